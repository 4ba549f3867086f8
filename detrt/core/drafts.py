"""Hidden folders for unfinished work. One that a killed process leaves is removed by the next that works there."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_PREFIX = ".detrt-work-"


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """A descriptor to lock. The kernel releases the lock however its process ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@cache
def clear_abandoned(parent: Path) -> None:
    """Removes the work folders in `parent` that no process holds. It looks once in a process's life."""
    with suppress(OSError):
        for folder in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError), _opened(folder) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


@contextmanager
def work_folder(parent: Path | None = None) -> Iterator[Path]:
    """A private folder that goes when the block ends. By default it is in the system's temporary folder."""
    parent = (parent or Path(tempfile.gettempdir())).absolute()
    clear_abandoned(parent)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:  # another process cleared it before it was locked
            continue
        try:
            with suppress(OSError):  # where there are no locks, nobody can take one to clear it either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists():
                yield folder
                return
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)
