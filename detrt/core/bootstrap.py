"""How detrt starts a Python process of its own, and how that process ends with its parent."""

import os
import sys
import threading
import time


def python_command(script: str) -> list[str]:
    """Runs `script` in a process that imports from where this one does.

    Unlike multiprocessing, it does not run this process's main script again.
    """
    path = [str(entry) for entry in sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; {script}"]


def exit_with_parent(status: int, grace_seconds: float = 0.0) -> None:
    """Makes this process exit once its parent dies or closes its stdin, even if its main thread hangs."""

    def wait_and_exit() -> None:
        os.read(sys.stdin.fileno(), 1)
        time.sleep(grace_seconds)
        os._exit(status)

    threading.Thread(target=wait_and_exit, daemon=True).start()
