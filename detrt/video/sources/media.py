"""The one rule for what is an image, what is a video and what is neither."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.video.sources.images import RAW_SUFFIXES, picture_kind
from detrt.video.sources.video import VIDEO_SUFFIXES, holds_video

log = logging.getLogger(__name__)

MediaKind = Literal["image", "video"]

_STILL_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".hif"}
_STILL_OR_ANIMATED_SUFFIXES = {".gif", ".webp", ".avif", ".apng"}
IMAGE_SUFFIXES = _STILL_SUFFIXES | _STILL_OR_ANIMATED_SUFFIXES

# These lie beside media in great numbers, or would repeat it, as playlists and thumbnails do.
_OTHER_SUFFIXES = {
    *(".txt", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".yml", ".toml", ".md", ".html", ".srt", ".xmp", ".aae"),
    *(".m3u", ".m3u8", ".mpd", ".sdp", ".ffconcat", ".thm", ".lrv"),
    *(".npy", ".npz", ".pt", ".pth", ".onnx", ".engine", ".zip", ".tar", ".gz", ".pdf"),
}
_NAMES_SHOWN = 3  # for each suffix


def media_kind(path: str | Path) -> MediaKind | None:
    """By the suffix, in any case. Where that does not settle it, by the content. An animation is a video."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in _STILL_SUFFIXES:
        return "image"
    if suffix in VIDEO_SUFFIXES:
        return "video"
    if suffix in _OTHER_SUFFIXES or suffix in RAW_SUFFIXES or not path.is_file():
        return None
    if kind := picture_kind(path):
        return kind
    if suffix in _STILL_OR_ANIMATED_SUFFIXES:  # reading it will say what is wrong
        return "image"
    return "video" if holds_video(str(path)) else None


def media_among(paths: Iterable[str], place: object, wanted: MediaKind | None = None) -> dict[str, MediaKind]:
    """The media among what a folder or glob holds, or those of the `wanted` kind. Names and counts the rest."""
    found: dict[str, MediaKind] = {}
    others: defaultdict[str, list[str]] = defaultdict(list)  # names, by suffix
    listed = list(paths)
    searched_folders = {os.path.dirname(path) for path in listed}  # noqa: PTH120
    for path in listed:
        if Path(path).is_dir():
            if path.rstrip("/") not in searched_folders:
                others["/"].append(f"{Path(path).name}/")
            continue
        kind = media_kind(path)
        if kind and wanted in (None, kind):
            found[path] = kind
        else:
            others[Path(path).suffix.lower()].append(Path(path).name)
    if others:
        count = sum(map(len, others.values()))
        log.info("Leaving out %d of what %s holds: %s.", count, place, "; ".join(map(_some_of, others.values())))
    return found


def _some_of(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def natural_order(path: str) -> list[Any]:
    """2.jpg comes before 10.jpg."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))]


def media_in(folder: Path, wanted: MediaKind | None = None) -> dict[Path, MediaKind]:
    """What lies directly inside `folder` and is not hidden, by name."""
    found = media_among(sorted(map(str, folder.glob("[!.]*")), key=natural_order), folder, wanted)
    if not found:
        raise DetrtError(f"{folder} holds no {wanted or 'images or video'}s. Subfolders are not searched.")
    return {Path(path): kind for path, kind in found.items()}


def list_images(paths: Iterable[Path]) -> list[Path]:
    """The files among `paths`, and the images directly inside the folders among them."""
    found: list[Path] = []
    for path in paths:
        if path.is_dir():
            found += media_in(path, "image")
        else:
            require_file(path)
            found.append(path)
    return found
