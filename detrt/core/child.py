"""Calls a function in a child process. TensorRT can abort, spoil the CUDA context or be killed for memory."""

import ast
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any, TypeVar

from detrt.core.drafts import work_folder
from detrt.core.errors import DetrtError, EngineError
from detrt.core.wording import keep_flags

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOG_LINE = "detrt-log "
_SIGKILL = 9


def in_child(what: str, function: Callable[..., T], *args: Any) -> T:
    """Returns its result or raises its DetrtError, and passes on its log. `what` names it in messages."""
    # The child imports from where this process does, and does not run this process's main script again.
    start = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import main; main()"
    with work_folder() as folder:
        task, outcome, noise = (Path(folder, name) for name in ("task", "outcome", "noise"))
        task.write_bytes(pickle.dumps((function, args, log.getEffectiveLevel())))
        command = [sys.executable, "-c", start, str(task), str(outcome)]
        with (
            noise.open("wb") as errors,
            subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, text=True, errors="replace") as child,
        ):
            try:
                for line in child.stdout or ():
                    if line.startswith(_LOG_LINE):
                        level, _, message = line.removeprefix(_LOG_LINE).partition(" ")
                        log.log(int(level), "%s", ast.literal_eval(message))
                child.wait()  # before its stdin is closed
            except BaseException:
                child.kill()
                raise
        if child.returncode:
            raise _explain(what, child.returncode, noise.read_bytes()[-1500:].decode(errors="replace"))
        result = pickle.loads(outcome.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _explain(what: str, status: int, last_words: str) -> DetrtError:
    if status == -_SIGKILL:
        return DetrtError(
            f"{what} was killed, most likely because memory ran out. Close other programs, add swap "
            "(on a Jetson, stop the desktop too), or export with a smaller --size or --batch."
        )
    if '\n  File "' in last_words:  # a traceback
        log.debug("%s", last_words)
        last_words = f"{last_words.strip().splitlines()[-1]} (detrt -v shows more)"
    how = f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return EngineError(f"{what} {how}. Its last output: {last_words.strip() or 'none'}")


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent dies
    os._exit(1)


def main() -> None:
    keep_flags()
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    function, args, level = pickle.loads(Path(sys.argv[1]).read_bytes())
    logging.basicConfig(stream=sys.stdout, format=f"{_LOG_LINE}%(levelno)d %(message)r")
    logging.getLogger("detrt").setLevel(level)
    try:
        result = function(*args)
    except (DetrtError, OSError) as error:
        result = error
    Path(sys.argv[2]).write_bytes(pickle.dumps(result))
    os._exit(0)  # skips the libraries' teardown, which could only spoil finished work
