"""`Detector`: frames in, detections out, on whichever back end the machine has."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from detrt.api.arguments import DetectorOptions
from detrt.api.models.backends import Model, require_runnable
from detrt.core.canvas import Size
from detrt.core.classes import class_mask
from detrt.core.detections import Detections, Image, require_size, size_of
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.core.segments import crowding
from detrt.core.wording import naming_keywords
from detrt.runtime.options import DEFAULT_CONF
from detrt.runtime.overlap import overlapped
from detrt.runtime.pipeline import Result, results_of
from detrt.video.capture.settings import SourceSettings
from detrt.video.feeds import Feeds
from detrt.video.options import SourceOptions
from detrt.video.sources import Frame, Source, find_sources

log = logging.getLogger(__name__)


class Detector:
    """Runs `model`: an .onnx file, an .engine file, or a name that is exported and cached on first use.

    Keeps detections of at least `conf`, and only of `classes` (names or ids) if given. `backend` is
    "tensorrt" or "cpu"; by default TensorRT if it works. `like` is a frame size, (width, height), or a list of
    them, to fit a named model's canvas to. `precision` is "fp32", "fp16" or "int8"; by default the fastest that the
    model is prepared for and passes its check at. Any thread may call it.

    With `lazy`, the model is loaded on first use. A pickle holds only these arguments, and its copy is lazy.

    Example:
        with Detector("detr-resnet-50", classes=["person"]) as detect:
            found = detect(cv2.imread("photo.jpg"))
    """

    @naming_keywords(DetectorOptions)
    def __init__(
        self,
        model: str | Path,
        conf: float = DEFAULT_CONF,
        classes: Iterable[str | int] | int | None = None,
        backend: str | None = None,
        like: Size | Sequence[Size] | None = None,
        lazy: bool = False,
        precision: str | None = None,
    ) -> None:
        DetectorOptions(conf=conf, backend=backend, precision=precision)  # checks them
        self.conf = conf
        self._classes = None if classes is None else [classes] if isinstance(classes, str | int) else list(classes)
        self._reference = model if require_runnable(model) else Path(model).absolute()
        sizes = [] if like is None else [(width, height) for width, height in np.reshape(like, (-1, 2)).tolist()]
        self._choices: dict[str, Any] = {"backend": backend, "like": sizes, "precision": precision}
        self.__setstate__({})
        if not lazy:
            self._load(model)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_model")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock, self._closed, self._reported_full = threading.RLock(), False, False
        self._reported_crowded = False
        self._reported_inexact = False
        self._model: Model | None = None

    @naming_keywords(DetectorOptions)
    def _load(self, model: str | Path) -> Model:
        with self._lock:
            if self._closed:
                raise DetrtError("This Detector is closed. Make a new one.")
            if self._model is None:
                with ExitStack() as stack:
                    loaded = stack.enter_context(closing(Model(model, **self._choices)))
                    self._wanted = None if self._classes is None else class_mask(self._classes, loaded.manifest.labels)
                    stack.pop_all()
                if self.conf < (floor := loaded.manifest.score_threshold):
                    log.warning(
                        "--conf is %g, but the model was exported to drop everything up to %g.", self.conf, floor
                    )
                self._model = loaded
            return self._model

    @property
    def manifest(self) -> Manifest:
        return (self._model or self._load(self._reference)).manifest

    @property
    def backend(self) -> str:
        return (self._model or self._load(self._reference)).kind

    @property
    def labels(self) -> tuple[str, ...]:
        return self.manifest.labels

    def __call__(self, frame: Image) -> Detections:
        """`frame` is uint8 [height, width, 3] in BGR order, as OpenCV gives it."""
        return self.submit(frame)()

    def submit(self, frame: Image) -> Callable[[], Detections]:
        """Starts on `frame`, and returns a function that waits for the result. On a GPU, two overlap."""
        pending = self._submit([frame])
        return lambda: self._filter(pending()[0])

    def batch(self, frames: Iterable[Image]) -> list[Detections]:
        """Any number of frames of any sizes, run as many at a time as the model was exported for.

        A generator is read as its frames are needed, and may reuse one buffer.
        """
        batches = _in_batches(frames, self.manifest.batch)
        return [self._filter(found) for found in overlapped(self._submit, batches)]

    @naming_keywords(SourceOptions)
    def stream(
        self,
        source: str | Path | int | Iterable[str | Path | int],
        *,
        wait: bool = False,
        resolution: Size | str | None = SourceOptions.resolution,
        fps: float | None = SourceOptions.fps,
        flip: str | int = SourceOptions.flip,
        timeout: float = SourceOptions.timeout,
        hardware: bool = SourceOptions.hardware,
    ) -> Generator[tuple[Frame, Detections], None, None]:
        """Frames and their detections, from one source or several, named as for `detrt run`.

        Files lose no frame. A live source gives its newest frame at each turn of the loop, and reconnects for
        ever; if none opens at the start that is an error, unless `wait`. The other options are those of `detrt run`.

        Example:
            for frame, found in detect.stream("rtsp://camera/stream1", fps=10):
                print(frame.utc, found.labels)
        """
        names = [source] if isinstance(source, str | Path | int) else source
        settings = SourceSettings().updated(
            resolution=resolution, fps=fps, flip=flip, timeout=timeout, hardware=hardware
        )
        return self._stream(find_sources(map(str, names), settings), wait)

    def _stream(self, sources: Sequence[Source], wait: bool) -> Generator[tuple[Frame, Detections], None, None]:
        feeds = Feeds(sources, wait)
        with closing(self.results(feeds)) as batches:
            for batch in batches:
                yield from ((result.frame, result.found) for result in batch)
        feeds.raise_failures()

    def results(self, feeds: Feeds) -> Generator[list[Result], None, None]:
        """What `stream` and `detrt run` share: one list for each batch, and an empty one while nothing comes."""

        def submit(frames: Sequence[Image]) -> Callable[[], list[tuple[Detections, Detections]]]:
            pending = self._submit(frames, feeds.live)
            return lambda: [(self._filter(found), self._of_wanted_classes(found)) for found in pending()]

        return results_of(feeds, self.manifest.batch, submit)

    def close(self) -> None:
        with self._lock:
            if self._model:
                self._model.close()
            self._closed = True

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, frames: Sequence[Image], live: bool = False) -> Callable[[], list[Detections]]:
        for frame in frames:
            _require_frame(frame)
        with self._lock:
            return self._load(self._reference).submit(frames, live)

    def _filter(self, found: Detections) -> Detections:
        kept = found[found.confidence >= self.conf]
        if len(kept) == self.manifest.max_detections and not self._reported_full:
            self._reported_full = True
            message = "All %d detections that the model can give are above --conf %g, so more objects may exist."
            log.warning(message, len(found), self.conf)
        if found.segments and found.segments.left_out and self.manifest.panoptic and not self._reported_crowded:
            self._reported_crowded = True
            log.warning("%s", crowding(self.manifest.panoptic, found.segments.left_out))
        if not found.exact and not self._reported_inexact:
            self._reported_inexact = True
            log.warning(
                "A frame needed more passes of NMS than a plugin-free engine makes, so its boxes may differ from the "
                "model's. Such frames are marked as not `exact`. An engine with plugins has no such limit."
            )
        return self._of_wanted_classes(kept)

    def _of_wanted_classes(self, found: Detections) -> Detections:
        return found if self._wanted is None else found[self._wanted[found.class_id]]


def _require_frame(frame: object) -> None:
    if not isinstance(frame, np.ndarray):
        raise DetrtError(f"A frame must be a numpy array, not {type(frame).__name__}. Read it with cv2.imread.")
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise DetrtError(
            f"A frame must be uint8 [height, width, 3] in BGR order, not {frame.dtype} {list(frame.shape)}. "
            "Convert it with cv2.cvtColor or astype."
        )
    require_size(size_of(frame), "A frame")


def _in_batches(frames: Iterable[Image], size: int) -> Iterator[list[Image]]:
    may_reuse_buffer = not isinstance(frames, list | tuple)
    batch: list[Image] = []
    for frame in frames:
        _require_frame(frame)
        waits_for_others = len(batch) + 1 < size
        batch.append(frame.copy() if may_reuse_buffer and waits_for_others else frame)
        if not waits_for_others:
            yield batch
            batch = []
    if batch:
        yield batch
