"""How files are checked and written."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from detrt.core.drafts import work_folder
from detrt.core.errors import DetrtError

SAMPLE_PHOTO = Path(__file__).parents[1] / "assets" / "astronaut.jpg"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def require_file(path: Path) -> None:
    if not path.is_file():
        raise DetrtError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")


def require_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuses an output path before any slow work is spent on it."""
    if not path.parent.is_dir():
        raise DetrtError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise DetrtError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    if not os.access(path.parent, os.W_OK):
        raise DetrtError(f"Cannot write {path}: {path.parent} is read-only. Choose another folder.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise DetrtError(f"{path} is also an input, and would be overwritten. Choose another output name.")


def require_onnx_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    if path.suffix.lower() != ".onnx":
        raise DetrtError(f"The output's name must end in .onnx, and {path} does not.")
    require_output(path, inputs)


def publish(draft: Path, path: Path) -> None:
    """Renames `draft` to `path`, once it is safely on disk."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a draft that replaces `path` if the block succeeds, and vanishes if not."""
    with work_folder(path.parent) as folder:
        draft = folder / path.name
        try:
            yield draft
            publish(draft, path)
        except OSError as error:
            if error.errno and not error.filename:  # a failed write does not say where
                error.filename = str(path)
            raise
