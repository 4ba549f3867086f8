"""Renders text in any script. Pillow has no fallback between fonts, so fontconfig finds one for each label."""

import itertools
import logging
import subprocess
import unicodedata
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageDraw, ImageFont

log = logging.getLogger(__name__)


class FontFace(NamedTuple):
    path: str
    number: int  # within that file


_BUILT_IN = FontFace("", 0)
_FONT_SIZE = 0.72  # as a share of the line's height
_BASELINE = 0.76


@lru_cache(maxsize=4096)
def _face_with(letters: frozenset[str]) -> FontFace | None:
    """A font that has all of `letters`, if one is installed."""
    if all(letter.isascii() for letter in letters):
        return _BUILT_IN
    charset = " ".join(f"{ord(letter):x}" for letter in letters)
    wanted = f":scalable=true:color=false:charset={charset}"

    def ask(*command: str) -> list[str]:
        return subprocess.check_output([*command, "-f", r"%{index} %{file}\n"], text=True, timeout=60).splitlines()

    try:
        able = ask("fc-list", wanted)
        preferred = ask("fc-match", f"sans-serif{wanted}")
    except (OSError, subprocess.SubprocessError):
        return None
    if not able:
        return None
    chosen = preferred[0] if preferred and preferred[0] in able else min(able)
    number, _, path = chosen.partition(" ")
    return FontFace(path, int(number))


@cache
def _report_missing_font(text: str) -> None:
    log.warning(
        "No installed font can draw the label %r, so its class id is shown. "
        "Run: sudo apt install fontconfig fonts-noto-core fonts-noto-cjk libfribidi0",
        text,
    )


def _script_of(letter: str) -> str:
    return "ASCII" if letter.isascii() else unicodedata.name(letter, "?").split()[0]


@lru_cache(maxsize=4096)
def _runs(text: str) -> list[tuple[str, FontFace | None]]:
    """One font for all of it if there is one, which keeps joined letters joined; else one for each script."""
    if face := _face_with(frozenset(text)):
        return [(text, face)]
    runs = ["".join(letters) for _, letters in itertools.groupby(text, _script_of)]
    return [(run, _face_with(frozenset(run))) for run in runs]


def drawable(text: str) -> bool:
    """Whether the installed fonts have all its letters. If not, it warns once."""
    if all(face for _, face in _runs(text)):
        return True
    _report_missing_font(text)
    return False


@lru_cache(maxsize=32)
def _font(face: FontFace, height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    size = round(height * _FONT_SIZE)
    return ImageFont.load_default(size) if face == _BUILT_IN else ImageFont.truetype(face.path, size, face.number)


@lru_cache(maxsize=1024)
def ink(text: str, height: int) -> NDArray[np.uint8]:
    """How much of each pixel the letters cover: [height, width]."""
    runs = [(run, _font(face or _BUILT_IN, height)) for run, face in _runs(text)]
    widths = [round(font.getlength(run)) for run, font in runs]
    *lefts, width = itertools.accumulate(widths, initial=0)
    mask = PIL.Image.new("L", (max(width, 1), height))
    for left, (run, font) in zip(lefts, runs, strict=True):
        ImageDraw.Draw(mask).text((left, round(height * _BASELINE)), run, 255, font, anchor="ls")
    return np.asarray(mask)
