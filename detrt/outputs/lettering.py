"""Renders text in any script. Pillow has no fallback between fonts, so fontconfig finds one for each label."""

import itertools
import logging
import subprocess
import unicodedata
from functools import cache, lru_cache

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageDraw, ImageFont

log = logging.getLogger(__name__)

Face = tuple[str, int]  # a font's file, and its index in it
_BUILT_IN: Face = ("", 0)


@lru_cache(maxsize=4096)
def _face_with(letters: frozenset[str]) -> Face | None:
    if all(letter.isascii() for letter in letters):
        return _BUILT_IN
    wanted = f":scalable=true:color=false:charset={' '.join(f'{ord(letter):x}' for letter in letters)}"

    def ask(*command: str) -> list[str]:
        return subprocess.check_output([*command, "-f", r"%{index} %{file}\n"], text=True, timeout=60).splitlines()

    try:  # the first knows which fonts have the letters, and the second which of them the system prefers
        able, preferred = ask("fc-list", wanted), ask("fc-match", f"sans-serif{wanted}")
    except (OSError, subprocess.SubprocessError):
        return None
    if not able:
        return None
    index, _, path = (preferred[0] if preferred and preferred[0] in able else min(able)).partition(" ")
    return path, int(index)


@cache
def _report_missing_font(text: str) -> None:
    log.warning(
        "No installed font can draw the label %r, so its class id is shown. "
        "Run: sudo apt install fontconfig fonts-noto-core fonts-noto-cjk libfribidi0",
        text,
    )


@lru_cache(maxsize=4096)
def _runs(text: str) -> list[tuple[str, Face | None]]:
    """One font for all of it if there is one, which keeps joined letters joined; else one for each script."""
    if face := _face_with(frozenset(text)):
        return [(text, face)]
    scripts = itertools.groupby(text, lambda letter: letter.isascii() or unicodedata.name(letter, "?").split()[0])
    return [(run, _face_with(frozenset(run))) for run in ("".join(letters) for _, letters in scripts)]


def drawable(text: str) -> bool:
    if not (able := all(face for _, face in _runs(text))):
        _report_missing_font(text)
    return able


@lru_cache(maxsize=32)
def _font(face: Face, height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    size = round(height * 0.72)
    return ImageFont.load_default(size) if face == _BUILT_IN else ImageFont.truetype(face[0], size, face[1])


@lru_cache(maxsize=1024)
def ink(text: str, height: int) -> NDArray[np.uint8]:
    """How much of each pixel the letters cover: [height, width]."""
    runs = [(run, _font(face or _BUILT_IN, height)) for run, face in _runs(text)]
    *lefts, width = itertools.accumulate((round(font.getlength(run)) for run, font in runs), initial=0)
    mask = PIL.Image.new("L", (max(width, 1), height))
    for left, (run, font) in zip(lefts, runs, strict=True):
        ImageDraw.Draw(mask).text((left, round(height * 0.76)), run, 255, font, anchor="ls")
    return np.asarray(mask)
