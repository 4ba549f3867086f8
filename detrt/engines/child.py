"""Builds in a child process: TensorRT can abort, or be killed for memory, and its memory is returned."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict

from detrt.engines.builder import Job, build_plan
from detrt.errors import DetrtError

log = logging.getLogger(__name__)

_PROGRESS, _ERROR = "detrt-progress ", "detrt-error "
_SECONDS_BETWEEN_REPORTS = 3
_SIGKILL = 9


class BuildError(DetrtError):
    """TensorRT made no plan, or a wrong one."""


def build_in_child(job: Job) -> None:
    # The child imports from where this process does, and not from the working folder.
    start = f"import sys; sys.path[:] = {sys.path!r}; from detrt.engines.child import main; main()"
    command = [sys.executable, "-c", start, json.dumps(asdict(job))]
    error, began = None, time.monotonic()
    with tempfile.TemporaryFile() as noise:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=noise, text=True, errors="replace") as child:
            try:
                reported = began
                for line in child.stdout or ():
                    if line.startswith(_ERROR):
                        error = json.loads(line.removeprefix(_ERROR))
                    elif line.startswith(_PROGRESS) and time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                        reported = time.monotonic()
                        log.info("  %3.0f s  %s", reported - began, line.removeprefix(_PROGRESS).strip())
            except BaseException:
                child.kill()
                raise
        if child.returncode:
            noise.seek(0)
            raise BuildError(error or _explain(child.returncode, noise.read()[-1500:].decode(errors="replace")))


def _explain(status: int, last_words: str) -> str:
    if status == -_SIGKILL:
        return (
            "The build was killed, most likely because memory ran out. Close other programs, add swap "
            "(on a Jetson, stop the desktop too), or export with a smaller --size or --batch."
        )
    how = f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return f"The build {how}. Its last output:\n{last_words.strip()}"


def main() -> None:
    try:
        build_plan(Job(**json.loads(sys.argv[1])), lambda step: print(_PROGRESS + step, flush=True))
    except (DetrtError, OSError) as error:
        print(f"\n{_ERROR}{json.dumps(str(error))}", flush=True)
        os._exit(1)
    os._exit(0)  # skips the libraries' teardown, which could only spoil a finished build
