"""Where results go: an image, an MP4, JSON Lines, a window or the terminal."""

import json
import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2

from detrt.detections import Detections, size_of
from detrt.errors import DetrtError
from detrt.files import draft_of, publish, require_output
from detrt.runtime.sources import IMAGE_SUFFIXES, Frame, Source

log = logging.getLogger(__name__)


class WindowClosedError(Exception):
    """The user ended the run from the window."""


class Output(ABC):
    drawn = True  # whether it shows the overlay

    @abstractmethod
    def write(self, frame: Frame, found: Detections) -> None: ...

    def close(self, complete: bool) -> None:  # noqa: B027 (not every output holds something)
        """`complete` is false if the run ended in an error."""


class FileOutput(Output):
    """Writes a draft, which takes the real name at the end. A failed run leaves that name alone."""

    def __init__(self, path: Path) -> None:
        self.path, self.draft = path, draft_of(path)

    def finish(self) -> None:
        """Flushes and closes the draft."""

    def close(self, complete: bool) -> None:
        if not self.draft.exists():
            return
        finished = False
        try:
            self.finish()
            finished = complete
        finally:
            path = self.path if finished else self.path.with_suffix(f".partial{self.path.suffix}")
            publish(self.draft, path)
            log.info("Wrote %s" if finished else "Kept what was done in %s", path)


class ImageFile(FileOutput):
    def write(self, frame: Frame, found: Detections) -> None:
        encoded, data = cv2.imencode(self.path.suffix, frame.image)
        if not encoded:
            raise DetrtError(f"Cannot encode {self.path} at this size. Write a .png instead.")
        self.draft.write_bytes(data)


class JsonLines(FileOutput):
    drawn = False
    _file: Any = None

    def write(self, frame: Frame, found: Detections) -> None:
        self._file = self._file or self.draft.open("w", encoding="utf-8")
        width, height = size_of(frame.image)
        line = {"source": frame.source, "frame": frame.index, "time": round(frame.time, 6)}
        line |= {"width": width, "height": height, "detections": found.to_records()}
        print(json.dumps(line), file=self._file, flush=True)

    def finish(self) -> None:
        self._file.close()


class VideoFile(FileOutput):
    """H.264, timed by the frames' own timestamps, so that dropped frames do not speed it up."""

    _TICKS = 90_000  # per second
    _container: Any = None
    _last_tick = -1

    def write(self, frame: Frame, found: Detections) -> None:
        import av

        image = frame.image
        if image.shape[0] % 2 or image.shape[1] % 2:  # 4:2:0 colour needs even sides
            image = cv2.copyMakeBorder(image, 0, image.shape[0] % 2, 0, image.shape[1] % 2, cv2.BORDER_REPLICATE)
        if self._container is None:
            self.draft.touch()
            self._container = av.open(f"file:{self.draft}", "w", format="mp4", options={"movflags": "+faststart"})
            rate = Fraction(frame.rate).limit_denominator(1001)
            # Without B-frames, frames are stored in the order shown and uneven timing survives.
            options = {"preset": "veryfast", "crf": "20", "bf": "0", "colorspace": "smpte170m"}
            self._stream = self._container.add_stream("libx264", rate, options)
            self._stream.width, self._stream.height = size_of(image)
            self._stream.codec_context.time_base = Fraction(1, self._TICKS)
        picture = av.VideoFrame.from_ndarray(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420), format="yuv420p")
        picture.time_base = Fraction(1, self._TICKS)
        picture.pts = self._last_tick = max(round(frame.time * self._TICKS), self._last_tick + 1)
        self._container.mux(self._stream.encode(picture))

    def finish(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


class Window(Output):
    """Closing it, q or Esc ends the run. An image stays until a key is pressed."""

    _TITLE = "detrt"

    def __init__(self, stills: Sequence[str]) -> None:
        if not has_display():
            raise DetrtError("--show needs a display, and DISPLAY is not set. Write a file with -o instead.")
        self._stills, self._open = set(stills), False

    def write(self, frame: Frame, found: Detections) -> None:
        if not self._open:
            try:
                cv2.namedWindow(self._TITLE, cv2.WINDOW_NORMAL | cv2.WINDOW_GUI_NORMAL)
            except cv2.error as error:
                raise DetrtError(
                    "This OpenCV cannot open a window. Replace opencv-python-headless with opencv-python, "
                    "or write a file with -o."
                ) from error
            width, height = size_of(frame.image)
            shrink = min(1600 / width, 900 / height, 1)
            cv2.resizeWindow(self._TITLE, round(width * shrink), round(height * shrink))
            self._open = True
        cv2.imshow(self._TITLE, frame.image)
        hold = frame.source in self._stills
        while True:
            key = cv2.waitKey(50 if hold else 1)
            if key in (ord("q"), 27) or self._was_closed():
                raise WindowClosedError
            if key >= 0 or not hold:
                return

    def _was_closed(self) -> bool:
        try:  # Qt answers 0 for a closed window. GTK knows no visibility, but forgets the window's mode.
            visible, mode = cv2.WND_PROP_VISIBLE, cv2.WND_PROP_AUTOSIZE
            return cv2.getWindowProperty(self._TITLE, visible) == 0 or cv2.getWindowProperty(self._TITLE, mode) < 0
        except cv2.error:
            return True

    def close(self, complete: bool) -> None:
        if self._open:
            cv2.destroyAllWindows()


class Printer(Output):
    drawn = False

    def write(self, frame: Frame, found: Detections) -> None:
        print(f"{frame.source} frame {frame.index}: {len(found)} found")
        for label, confidence, box in zip(found.labels, found.confidence, found.xyxy, strict=True):
            print(f"  {label} {confidence:.2f} [{', '.join(f'{value:.0f}' for value in box)}]")
        sys.stdout.flush()


def _file_output(path: Path, sources: Sequence[Source]) -> FileOutput:
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return JsonLines(path)
    if suffix != ".mp4" and suffix not in IMAGE_SUFFIXES:
        raise DetrtError(f"Cannot tell what to write to {path}. End its name in .mp4, .jsonl, .jpg or .png.")
    if len(sources) > 1:
        raise DetrtError(f"{path} can show one source, not {len(sources)}. Run them one by one, or write .jsonl.")
    if suffix == ".mp4":
        return VideoFile(path)
    if sources[0].kind != "image":
        raise DetrtError(f"{path} can hold one image, not a {sources[0].kind}'s frames. Write .mp4 instead.")
    return ImageFile(path)


def plan_outputs(paths: Sequence[Path], show: bool, sources: Sequence[Source]) -> list[Output]:
    """Checks everything that can be checked in advance, and creates nothing."""
    outputs: list[Output] = []
    for path in {path.resolve(): path for path in paths}.values():
        outputs.append(_file_output(path, sources))
        require_output(path, [Path(source.name) for source in sources])
    if show or (not outputs and has_display() and sys.stdout.isatty()):
        outputs.append(Window([source.name for source in sources if source.kind == "image"]))
    return outputs or [Printer()]
