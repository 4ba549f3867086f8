"""Calls a function in a child process. TensorRT can abort, spoil the CUDA context or be killed for memory."""

import ast
import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any, TypeVar

from detrt.core.bootstrap import exit_with_parent, python_command
from detrt.core.drafts import work_folder
from detrt.core.errors import DetrtError, EngineError
from detrt.core.wording import keep_flags

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOG_LINE = "detrt-log "
_SIGKILL = 9
_BYTES_OF_STDERR_SHOWN = 1500


def in_child(what: str, function: Callable[..., T], *args: Any) -> T:
    """Returns its result or raises its DetrtError, and passes on its log. `what` names it in messages."""
    with work_folder() as folder:
        task = Path(folder, "task")
        outcome = Path(folder, "outcome")
        stderr = Path(folder, "stderr")
        task.write_bytes(pickle.dumps((function, args, log.getEffectiveLevel())))
        command = python_command(f"from {__name__} import main; main()")
        status = _run([*command, str(task), str(outcome)], stderr)
        if status:
            raise _explain(what, status, stderr.read_bytes()[-_BYTES_OF_STDERR_SHOWN:].decode(errors="replace"))
        result = pickle.loads(outcome.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _run(command: list[str], stderr: Path) -> int:
    """Passes on the child's log until it ends, and returns its exit status."""
    with (
        stderr.open("wb") as errors,
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, text=True, errors="replace") as child,
    ):
        try:
            for line in child.stdout or ():
                if line.startswith(_LOG_LINE):
                    level, _, message = line.removeprefix(_LOG_LINE).partition(" ")
                    log.log(int(level), "%s", ast.literal_eval(message))
            return child.wait()  # before its stdin is closed
        except BaseException:
            child.kill()
            raise


def _explain(what: str, status: int, last_output: str) -> DetrtError:
    if status == -_SIGKILL:
        return DetrtError(
            f"{what} was killed, most likely because memory ran out. Close other programs, add swap "
            "(on a Jetson, stop the desktop too), or export with a smaller --size or --batch."
        )
    if '\n  File "' in last_output:  # a traceback
        log.debug("%s", last_output)
        last_output = f"{last_output.strip().splitlines()[-1]} (detrt -v shows more)"
    how = f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return EngineError(f"{what} {how}. Its last output: {last_output.strip() or 'none'}")


def main() -> None:
    """The child's side. Its arguments are the files of the task and of the outcome."""
    keep_flags()
    exit_with_parent(status=1)
    function, args, level = pickle.loads(Path(sys.argv[1]).read_bytes())
    logging.basicConfig(stream=sys.stdout, format=f"{_LOG_LINE}%(levelno)d %(message)r")
    logging.getLogger("detrt").setLevel(level)
    try:
        result = function(*args)
    except (DetrtError, OSError) as error:
        result = error
    Path(sys.argv[2]).write_bytes(pickle.dumps(result))
    os._exit(0)  # skips the libraries' teardown, which could only spoil finished work
