"""The options that say where labelled images are, and how frames are drawn from sources."""

from dataclasses import dataclass
from typing import Annotated

from detrt.core.options import File, Option, Options, between, positive

MAX_FRAMES = 4096

Images = Annotated[File | None, Option("DIR", "The images of --data. Default: beside it.")]


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    frames: Annotated[int, Option("N", "The most frames to sample from the sources.", between(1, MAX_FRAMES))] = 256
    duration: Annotated[float | None, Option("SECONDS", "How long to watch a camera.", positive())] = None
