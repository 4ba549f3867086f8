"""Turns -o into outputs. Checks everything that can be checked in advance, and creates nothing."""

import math
import os
from collections.abc import Container, Sequence
from pathlib import Path

from detrt.core.errors import DetrtError
from detrt.outputs.base import Output
from detrt.outputs.files import ImageFiles, Recording, Stdout, can_encode
from detrt.outputs.formats import CocoIds, CocoResults, Format, JsonLines, MotResults
from detrt.outputs.mp4 import Mp4
from detrt.outputs.names import Names, Protected
from detrt.video.sources import Source
from detrt.video.sources.media import IMAGE_SUFFIXES

_FORMATS: dict[str, type[Format]] = {".mp4": Mp4, ".jsonl": JsonLines, ".json": CocoResults, ".txt": MotResults}
_IN_A_FOLDER = {"image": "{source}.jpg", "video": "{source}-{frame}.jpg", "live": "{source}-{time}-{frame}.jpg"}


def wants_coco_results(targets: Sequence[str]) -> bool:
    return _wants(CocoResults, targets)


def wants_tracks(targets: Sequence[str]) -> bool:
    """Whether an output cannot be written without tracking."""
    return _wants(MotResults, targets)


def _wants(kind: type[Format], targets: Sequence[str]) -> bool:
    return any(_FORMATS.get(Path(target).suffix.lower()) is kind and not _is_folder(target) for target in targets)


def _is_folder(target: str) -> bool:
    return target.endswith("/") or Path(target).is_dir()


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
    for target in _without_repeats(targets):
        path = Path(target)
        suffix = path.suffix.lower()
        if target == "-":
            outputs.append(Stdout(sources, JsonLines))
        elif "://" in target:
            raise DetrtError("-o takes a file or a folder, not a URL. To watch from elsewhere, use --web.")
        elif _is_folder(target):
            outputs += _folder(path, sources, protected)
        elif suffix in IMAGE_SUFFIXES:
            if not can_encode(suffix):
                raise DetrtError(f"Cannot write {path}: OpenCV has no encoder for {suffix}. End it in .jpg or .png.")
            outputs.append(_images(Names(path, protected), sources))
        elif suffix in _FORMATS:
            if segment and "{time}" not in target:
                path = path.with_stem(f"{path.stem}-{{time}}")
            names = Names(path, protected)
            for group in _groups(names, sources, _FORMATS[suffix], segment):
                outputs.append(Recording(names, group, _FORMATS[suffix], segment, unread, ids))
        else:
            raise DetrtError(
                f"Cannot tell what to write to {path}. End its name in .mp4, .jsonl, .json, .txt, .jpg or .png, "
                "or in / for a folder of images."
            )
    if segment and not any(isinstance(output, Recording) for output in outputs):
        raise DetrtError("--segment has no recording to divide. Add one, such as -o out.mp4.")
    return outputs


def _without_repeats(targets: Sequence[str]) -> list[str]:
    by_real_path = {target if target == "-" else os.path.realpath(target): target for target in targets}
    return list(by_real_path.values())


def _folder(path: Path, sources: Sequence[Source], protected: Protected) -> list[Output]:
    input_folders = (Path(source.address).parent for source in sources if source.kind == "image")
    if path.is_dir() and any(folder.samefile(path) for folder in input_folders):
        raise DetrtError(f"{path} holds input images, and its files could be overwritten. Choose another folder.")
    outputs: list[Output] = []
    for kind, template in _IN_A_FOLDER.items():
        group = [source for source in sources if kind == ("live" if source.live else source.kind)]
        if group:
            outputs.append(_images(Names(path / template, protected), group))
    return outputs


def _require_own_files(names: Names, sources: Sequence[Source], shared: bool) -> None:
    """Each source needs a name of its own, unless a file can be `shared`, and that name must be free."""
    if not shared and len(sources) > 1 and "source" not in names.placeholders:
        example = names.template.with_stem(f"{names.template.stem}-{{source}}")
        raise DetrtError(f"{names.template} can hold one source, not {len(sources)}. Name it {example}.")
    for source in sources if "source" in names.placeholders else sources[:1]:
        names.path_for(source)


def _images(names: Names, sources: Sequence[Source]) -> ImageFiles:
    if "frame" not in names.placeholders and any(source.kind != "image" for source in sources):
        raise DetrtError(
            f"{names.template} can hold one image, not a video's frames. Write .mp4 instead, or put {{frame}} in it."
        )
    _require_own_files(names, sources, shared=False)
    return ImageFiles(names, sources)


def _groups(names: Names, sources: Sequence[Source], kind: type[Format], segment: float | None) -> list[list[Source]]:
    """The sources of each recording. Files share one, since they come in turn."""
    live = [source for source in sources if source.live]
    files = [source for source in sources if not source.live]
    if kind is CocoResults and live:
        raise DetrtError(f"{names.template} would be COCO results, which need an end. For a camera, write .jsonl.")
    only_images = all(source.kind == "image" for source in sources)
    holds_several_sources = kind is JsonLines or (kind is CocoResults and only_images)
    divides_files = bool(segment and files)  # each file's time starts at 0
    _require_own_files(names, sources, shared=holds_several_sources and not divides_files)
    if "source" not in names.placeholders:
        return [list(sources)]
    return [[source] for source in live] + ([files] if files else [])
