"""Class names that the user supplies."""

from collections.abc import Sequence
from pathlib import Path

from detrt.errors import DetrtError
from detrt.files import require_file


def read_labels(path: Path) -> list[str]:
    """One name per line, in the order of the class ids."""
    require_file(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DetrtError(f"{path} is not UTF-8 text. Save it as UTF-8, with one class name per line.") from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def fit_labels(names: Sequence[str], classes: int, background: Sequence[str]) -> tuple[str, ...]:
    """One name per class id. A list may leave out the background slot."""
    if len(names) == classes:
        return tuple(names)
    names_background = bool(names) and names[0].strip("_").lower() == "background"
    if len(names) + len(background) == classes and not names_background:
        return (*background, *names)
    detail = f" ({classes - 1} and the background)" if background else ""
    raise DetrtError(
        f"{len(names)} labels were given, but the model has {classes} classes{detail}. "
        "Give one name per class, in the order of their ids; in a file, one per line."
    )
