"""The cache folder: what is slow to make, kept for the next run within a limit of size."""

import errno
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from detrt.core.drafts import clear_abandoned, work_folder
from detrt.core.errors import DetrtError
from detrt.core.files import atomic, sha256

log = logging.getLogger(__name__)

DEFAULT_LIMIT = "10GB"

_SEAL = ".sha256"  # marks an entry as whole. Its time is that of the entry's last use
_LOCKS = ".locks"
_UNITS = {"K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_ENTRY = re.compile(r".*-[0-9a-f]{16}")
_LOOSE_FILE = re.compile(r"(timing|runtime)-[0-9a-f]{16}\.cache")
_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNWRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)

_used: set[Path] = set()  # by this process, which may be about to read them


def cache_dir() -> Path:
    """The cache's folder, which may not exist yet."""
    if chosen := os.environ.get("DETRT_CACHE"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("detrt")


def is_cached(path: Path) -> bool:
    return path.parent.parent.absolute() == cache_dir() and bool(_ENTRY.fullmatch(path.parent.name))


def size_limit() -> int:
    """The most that the cache may hold, in bytes."""
    text = os.environ.get("DETRT_CACHE_LIMIT") or DEFAULT_LIMIT
    size = re.fullmatch(r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?P<unit>[KMGT])B?\s*", text.upper())
    if not size:
        raise DetrtError(f"DETRT_CACHE_LIMIT is {text!r}. Give a size with its unit, such as 500MB or 20GB.")
    return round(float(size["number"]) * _UNITS[size["unit"]])


@cache
def code_version() -> str:
    """A hash of every source file of detrt. It is part of each key, so no upgrade can serve a stale entry."""
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.cu")]):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _short_hash(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


@contextmanager
def _writing() -> Iterator[Path]:
    """The cache folder, which now exists. A failure to write there is put in words."""
    root = cache_dir()
    try:
        root.mkdir(parents=True, exist_ok=True)
        yield root
    except OSError as error:
        if error.filename:
            place = Path(error.filename).absolute()
            ours = place.is_relative_to(root) or root.is_relative_to(place)
        else:
            ours = error.errno in _FULL  # a failed write does not say where
        if not ours or error.errno not in _FULL + _UNWRITABLE:
            raise
        state = "is on a full disk" if error.errno in _FULL else "cannot be written to"
        raise DetrtError(
            f"The cache, {root}, {state} ({error.strerror}). Set DETRT_CACHE to a writable folder with 2 GB free."
        ) from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For large temporary files. It is on disk, where the system's own may be in memory."""
    with _writing() as root, work_folder(root) as folder:
        yield folder


def clear_leftovers() -> None:
    """Removes the scratch folders of commands that were killed. They may hold a camera's frames."""
    clear_abandoned(cache_dir())
    clear_abandoned(Path(tempfile.gettempdir()))


def loose_file(kind: str, key: object) -> Path:
    """Where to keep a file that its user updates and checks itself."""
    return cache_dir() / f"{kind}-{_short_hash(key)}.cache"


def _digest(folder: Path) -> bytes:
    """What an entry's seal holds: its files' hashes, and its key, so that another entry's files do not pass."""
    return " ".join([folder.name[-16:], *map(sha256, sorted(folder.glob("[!.]*")))]).encode()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _digest(folder)
    except OSError:
        return False


@contextmanager
def _locked(entry: Path, wait: bool) -> Iterator[None]:
    """Holds the entry's lock. Raises TimeoutError if another process has it, unless `wait`."""
    from filelock import FileLock

    (entry.parent / _LOCKS).mkdir(exist_ok=True)
    lock = FileLock(entry.parent / _LOCKS / entry.name)
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        if not wait:
            raise
        log.info("Waiting for another process that is using %s.", entry)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _last_use(entry: Path) -> float:
    seal = entry / _SEAL
    return (seal if seal.exists() else entry).stat().st_mtime


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.rglob("*")) if entry.is_dir() else entry.stat().st_size


def _is_entry(path: Path) -> bool:
    """Whether detrt made it. DETRT_CACHE may name a folder that holds other files too."""
    if not path.is_dir():
        return bool(_LOOSE_FILE.fullmatch(path.name))
    ours = (path / _SEAL).exists() or (path.parent / _LOCKS / path.name).exists()
    return ours and bool(_ENTRY.fullmatch(path.name))


def _evict(root: Path, limit: int) -> None:
    """Removes the least recently used entries until the rest fit the limit. Those in use stay."""
    entries = []
    for path in root.iterdir():
        with suppress(OSError):  # another process may be evicting too
            if _is_entry(path):
                entries.append((_last_use(path), _size(path), path))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            return
        if path in _used:
            continue
        with suppress(OSError), _locked(path, wait=False):
            log.debug("Evicting %s from the cache.", path.name)
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
            excess -= size


def cached(name: str, key: object, make: Callable[[Path], object]) -> Path:
    """The file `name` for `key`, made now unless an undamaged one exists. One process makes it at a time."""
    limit = size_limit()
    folder = cache_dir() / f"{Path(name).stem[:60]}-{_short_hash((key, code_version()))}"
    _used.add(folder)
    if _is_whole(folder):  # this needs no lock, so a read-only cache serves what it has
        with suppress(OSError):
            os.utime(folder / _SEAL)
        return folder / name
    with _writing() as root, _locked(folder, wait=True):
        if not _is_whole(folder):
            if (folder / _SEAL).exists():
                log.warning("The cached %s is damaged; making it again.", folder / name)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            make(folder / name)
            with atomic(folder / _SEAL) as draft:
                draft.write_bytes(_digest(folder))
            _evict(root, limit)
    return folder / name
