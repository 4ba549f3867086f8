"""Turns what a user names (sources, folders, globs and TOML files) into sources with distinct names."""

import glob
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.core.masking import masked
from detrt.video.capture.passwords import has_secret
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources.media import media_among, natural_order
from detrt.video.sources.source import LAST_CAMERA, Source, is_camera_index

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_LIVE_SOURCES = 64
MAX_TOML_BYTES = 1 << 20

_NOT_A_PATH = re.compile(r"\d+$|\s*\w+:/|\s*\w+(\s.*)?!", re.DOTALL)  # an index, a URL or a pipeline


def find_sources(names: Iterable[str], settings: SourceSettings) -> list[Source]:
    """`settings` apply to all of them, except where a TOML table has its own."""
    sources: list[Source] = []
    for name in names:
        is_toml = name.lower().endswith(".toml") and "://" not in name
        sources += _from_toml(Path(name), settings) if is_toml else _expand(name, settings)
    if not sources:
        raise DetrtError("No source was given. Name a camera, a stream, a file or a folder.")
    count = len([source for source in sources if source.live])
    if count > MAX_LIVE_SOURCES:
        raise DetrtError(f"{count} live sources are over the limit of {MAX_LIVE_SOURCES}. Share them among runs.")
    names_taken: dict[str, int] = {}
    slugs_taken: dict[str, int] = {}
    return [
        replace(source, name=_distinct(source.name, names_taken), slug=_distinct(source.slug, slugs_taken))
        for source in sources
    ]


def _distinct(name: str, taken: dict[str, int]) -> str:
    """The first free one of name, name-2, name-3 and so on. `taken` has each name's last number."""
    free = name
    while free in taken:
        taken[name] += 1
        free = f"{name}-{taken[name]}"
    taken[free] = 1
    return free


def _is_glob(text: str) -> bool:
    """A mistyped address with a password is no glob, since the error for a glob quotes it."""
    if not re.search(r"[*?[]", text) or _NOT_A_PATH.match(text):
        return False
    return not has_secret(text) and not os.path.exists(text)  # noqa: PTH110


def _expand(text: str, settings: SourceSettings, name: str | None = None) -> list[Source]:
    """The media in a folder or glob, or else the one source that `text` names."""
    if os.path.isdir(text) and not is_camera_index(text):  # noqa: PTH112 (Path's tests raise on a long pipeline)
        pattern = str(Path(glob.escape(text), "*"))
    elif _is_glob(text):
        pattern = text
    else:
        return [Source.parse(text, settings, name)]
    paths = sorted(glob.glob(pattern, recursive=True), key=natural_order)  # noqa: PTH207 (it may be absolute)
    if paths and text.startswith("/dev/"):
        return [Source.parse(path, settings) for path in paths]
    found = media_among(paths, text)
    if not found:
        raise DetrtError(f"There are no images or videos in {text}. Check the path; folder/** looks in subfolders.")
    return [Source.of_file(path, settings, kind=kind) for path, kind in found.items()]


def _address(source: str | int, folder: Path) -> str:
    """The address of a table's source. A bare number is a camera, and a path starts at the list's `folder`."""
    if isinstance(source, int):
        return f"/dev/video{source}" if 0 <= source <= LAST_CAMERA else str(source)
    path = str(folder / os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    numbered_file = source.isdecimal() and os.path.exists(path)  # noqa: PTH110
    return source if _NOT_A_PATH.match(source) and not numbered_file else path


def _read_toml(path: Path) -> dict[str, Any]:
    require_file(path)
    if path.stat().st_size > MAX_TOML_BYTES:
        raise DetrtError(f"{path} is over the limit of {MAX_TOML_BYTES:,} bytes for a list of sources.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise DetrtError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise DetrtError(
            f"{path} is not valid TOML: {error}. Put addresses, resolutions and names with spaces in 'single quotes', "
            "write true and false in lower case, and give each table its own name."
        ) from None


def _from_toml(path: Path, defaults: SourceSettings) -> list[Source]:
    """One table for each source, under its name. Messages quote no address."""
    tables = _read_toml(path)
    layout = "Give each source a table: [door], and under it source = 'rtsp://...'."
    if not tables:
        raise DetrtError(f"{path} lists no source. {layout}")
    sources = []
    for name, table in tables.items():
        try:
            names_source = isinstance(table, dict) and type(table.get("source")) in (str, int) and table["source"] != ""
            if not names_source:
                raise DetrtError(f"It names no source. {layout}")
            text = _address(table.pop("source"), path.parent)
            sources += _expand(text, defaults.updated(**table), masked(name))
        except DetrtError as error:
            raise DetrtError(f"{path}, [{name}]: {error}") from None
    return sources
