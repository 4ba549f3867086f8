"""Turns -o into outputs. Checks everything that can be checked in advance, and creates nothing."""

import math
import os
from collections.abc import Container, Sequence
from pathlib import Path

from detrt.core.errors import DetrtError
from detrt.outputs.base import Output
from detrt.outputs.files import Images, Recording, Stdout
from detrt.outputs.formats import CocoIds, CocoResults, Format, JsonLines
from detrt.outputs.mp4 import Mp4
from detrt.outputs.names import Names, Protected
from detrt.video.sources import IMAGE_SUFFIXES, Source

_FORMATS: dict[str, type[Format]] = {".mp4": Mp4, ".jsonl": JsonLines, ".json": CocoResults}
_IN_A_FOLDER = {"image": "{source}.jpg", "video": "{source}-{frame}.jpg", "live": "{source}-{time}-{frame}.jpg"}


def wants_coco_results(targets: Sequence[str]) -> bool:
    return any(_FORMATS.get(Path(target).suffix.lower()) is CocoResults for target in targets)


def plan_outputs(
    targets: Sequence[str],
    sources: Sequence[Source],
    protected: Protected,
    segment: float | None,
    unread: Container[str],
    ids: CocoIds | None = None,
) -> list[Output]:
    if segment is not None and not 1 <= segment < math.inf:
        raise DetrtError(f"--segment is {segment:g}. Give a length of at least 1, in seconds.")
    outputs: list[Output] = []
    for target in {target if target == "-" else os.path.realpath(target): target for target in targets}.values():
        path = Path(target)
        if target == "-":
            outputs.append(Stdout(sources, JsonLines))
        elif "://" in target:
            raise DetrtError("-o takes a file or a folder, not a URL. To watch from elsewhere, use --web.")
        elif target.endswith("/") or path.is_dir():
            outputs += _folder(path, sources, protected)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            outputs.append(_images(Names(path, protected), sources))
        elif kind := _FORMATS.get(path.suffix.lower()):
            timed = path.with_stem(f"{path.stem}-{{time}}") if segment and "{time}" not in target else path
            names = Names(timed, protected)
            outputs += [
                Recording(names, group, kind, segment, unread, ids) for group in _groups(names, sources, kind, segment)
            ]
        else:
            raise DetrtError(
                f"Cannot tell what to write to {path}. End its name in .mp4, .jsonl, .json, .jpg or .png, "
                "or in / for a folder of images."
            )
    if segment and not any(isinstance(output, Recording) for output in outputs):
        raise DetrtError("--segment has no recording to divide. Add one, such as -o out.mp4.")
    return outputs


def _folder(path: Path, sources: Sequence[Source], protected: Protected) -> list[Output]:
    if path.is_dir() and any(s.kind == "image" and Path(s.address).parent.samefile(path) for s in sources):
        raise DetrtError(f"{path} holds input images, and its files could be overwritten. Choose another folder.")
    groups = {kind: [s for s in sources if kind == ("live" if s.live else s.kind)] for kind in _IN_A_FOLDER}
    return [_images(Names(path / _IN_A_FOLDER[kind], protected), group) for kind, group in groups.items() if group]


def _require_own_files(names: Names, sources: Sequence[Source], shared: bool) -> None:
    if not shared and len(sources) > 1 and "source" not in names.placeholders:
        example = names.template.with_stem(f"{names.template.stem}-{{source}}")
        raise DetrtError(f"{names.template} can hold one source, not {len(sources)}. Name it {example}.")
    for source in sources if "source" in names.placeholders else sources[:1]:
        names.path_for(source)


def _images(names: Names, sources: Sequence[Source]) -> Images:
    if "frame" not in names.placeholders and any(source.kind != "image" for source in sources):
        raise DetrtError(
            f"{names.template} can hold one image, not a video's frames. Write .mp4 instead, or put {{frame}} in it."
        )
    _require_own_files(names, sources, shared=False)
    return Images(names, sources)


def _groups(names: Names, sources: Sequence[Source], kind: type[Format], segment: float | None) -> list[list[Source]]:
    """The sources of each recording. Files share one, since they come in turn."""
    live, files = [s for s in sources if s.live], [s for s in sources if not s.live]
    if kind is CocoResults and live:
        raise DetrtError(f"{names.template} would be COCO results, which need an end. For a camera, write .jsonl.")
    shared = kind is JsonLines or (kind is CocoResults and all(source.kind == "image" for source in sources))
    _require_own_files(names, sources, shared and not (segment and files))
    if "source" not in names.placeholders:
        return [list(sources)]
    return [[source] for source in live] + ([files] if files else [])
