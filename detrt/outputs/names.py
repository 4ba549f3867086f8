"""The names of output files: their placeholders, and the files that they must not replace."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from detrt.core.errors import DetrtError
from detrt.core.files import require_output
from detrt.outputs.ownership import require_replaceable
from detrt.video.sources import Frame, Source

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_KNOWN = ("source", "time", "frame")


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def claim(path: Path) -> Path:
    """Creates `path`, or if that exists the first free one of name-2, name-3 and so on."""
    for number in itertools.count(1):
        free = path.with_stem(f"{path.stem}-{number}") if number > 1 else path
        with suppress(FileExistsError):
            free.touch(exist_ok=False)
            break
    return free


class Protected:
    """What a run may not replace: its `inputs`, by any link or spelling, and unless `overwrite` what others wrote."""

    def __init__(self, inputs: Iterable[Path], overwrite: bool = False) -> None:
        self._identities = {_identity(path) for path in inputs} - {None}
        self._overwrite = overwrite

    def require_free(self, output: Path, live: bool) -> None:
        """A `live` output replaces nothing: it claims a new name."""
        if _identity(output) in self._identities:
            raise DetrtError(f"{output} is also an input, and would be overwritten. Choose another output name.")
        if not (live or self._overwrite):
            require_replaceable(output, "Choose another output name, or add --overwrite to replace it.")


class Names:
    """The name given to -o. If it has placeholders, its folders need not exist yet."""

    def __init__(self, template: Path, protected: Protected) -> None:
        self.template = template
        self.protected = protected
        self._began = datetime.now(timezone.utc)
        self.placeholders = set(_PLACEHOLDER.findall(str(template)))
        if unknown := self.placeholders.difference(_KNOWN):
            raise DetrtError(f"{template} has {{{min(unknown)}}}. A name takes {{source}}, {{time}} and {{frame}}.")
        folder = template.parent
        if self.placeholders:
            folder = next(parent for parent in template.parents if parent.exists())
        if folder.is_file():
            raise DetrtError(f"Cannot write into {folder}: it is a file. Choose another folder.")
        require_output(folder / template.name)

    def path_for(self, source: Source, frame: Frame | None = None) -> Path:
        """A file's frames are timed as if it began with the run. With no `frame`, it is the first one's."""
        moment = self._began
        if frame:
            moment = frame.utc or self._began + timedelta(seconds=frame.time)
        values = {
            "source": source.slug.strip(".") or "_",
            "time": f"{moment:%Y%m%dT%H%M%SZ}",
            "frame": f"{frame.index if frame else 0:06d}",
        }
        path = Path(_PLACEHOLDER.sub(lambda match: values[match[1]], str(self.template)))
        self.protected.require_free(path, source.live)
        return path
