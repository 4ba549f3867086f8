"""`Detector`: frames in, detections out, on whichever back end the machine has."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from detrt.api.arguments import DetectorOptions, DetectorScope, RunArguments
from detrt.api.models.backends import Model, require_runnable
from detrt.core.canvas import Size
from detrt.core.classes import class_mask
from detrt.core.detections import Detections, Image, require_size, size_of
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.core.wording import naming_keywords
from detrt.runtime.backend import Pending
from detrt.runtime.options import DEFAULT_CONF
from detrt.runtime.overlap import overlapped
from detrt.runtime.pipeline import Pipeline, Result, Stage
from detrt.runtime.stages import ClassFilter, ConfidenceFilter, LimitWarnings, StatusUpdate
from detrt.tracking.options import Every, TrackingOptions
from detrt.video.capture.settings import SourceSettings
from detrt.video.feeds import Feeds
from detrt.video.options import SourceOptions
from detrt.video.sources import Frame, Source, find_sources

log = logging.getLogger(__name__)

_NOT_PICKLED = ("_lock", "_model", "_limits", "_class_filter")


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

    @naming_keywords(RunArguments)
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
        DetectorOptions(backend=backend, precision=precision)  # checks them
        scope = DetectorScope(classes=classes, like=like)
        self._confidence = ConfidenceFilter(_checked_conf(conf))
        self._classes = _listed_classes(scope.classes)
        is_named = require_runnable(model) is not None
        self._reference = model if is_named else Path(model).absolute()  # the working directory may change
        self._backend_name = backend
        self._like = _listed_sizes(scope.like)
        self._precision = precision
        self._start_unloaded()
        if not lazy:
            self._load(model)

    @property
    def conf(self) -> float:
        """The lowest confidence that is kept. It may be changed at any time."""
        return self._confidence.conf

    @conf.setter
    def conf(self, conf: float) -> None:
        self._confidence.conf = _checked_conf(conf)

    @property
    def manifest(self) -> Manifest:
        """What the model's file says of it: its labels, canvas, batch and preprocessing."""
        return self._loaded().manifest

    @property
    def backend(self) -> str:
        """Which back end runs the model: "tensorrt" or "cpu"."""
        return self._loaded().kind

    @property
    def labels(self) -> tuple[str, ...]:
        """The model's class names, indexed by class id."""
        return self.manifest.labels

    def __call__(self, frame: Image) -> Detections:
        """`frame` is uint8 [height, width, 3] in BGR order, as OpenCV gives it."""
        return self.submit(frame)()

    def submit(self, frame: Image) -> Callable[[], Detections]:
        """Starts on `frame`, and returns a function that waits for the result. On a GPU, two overlap.

        Example:
            first = detect.submit(left)
            second = detect.submit(right)
            print(first().labels, second().labels)
        """
        try:
            _require_frame(frame)
            return partial(self._collect, self._submit([frame]))
        except DetrtError as error:
            _raise_with_keywords(error)

    @naming_keywords(RunArguments)
    def batch(self, frames: Iterable[Image]) -> list[Detections]:
        """Any number of frames of any sizes, run as many at a time as the model was exported for.

        A generator is read as its frames are needed, and may reuse one buffer.

        Example:
            results = detect.batch(cv2.imread(name) for name in glob.glob("photos/*.jpg"))
        """
        batches = _in_batches(frames, self.manifest.batch)
        return [self._filter(found) for found in overlapped(self._submit, batches)]

    @naming_keywords(RunArguments)
    def stream(
        self,
        source: str | Path | int | Iterable[str | Path | int],
        *,
        track: bool = TrackingOptions.track,
        every: Every | None = TrackingOptions.every,
        look_ahead: bool = TrackingOptions.look_ahead,
        wait: bool = False,
        resolution: Size | str | None = SourceOptions.resolution,
        fps: float | None = SourceOptions.fps,
        flip: str | int = SourceOptions.flip,
        timeout: float = SourceOptions.timeout,
        hardware: bool = SourceOptions.hardware,
    ) -> Generator[tuple[Frame, Detections], None, None]:
        """Frames and their detections, from one source or several, named as for `detrt run`.

        Files lose no frame. A live source gives its newest frame at each turn of the loop, and reconnects for
        ever; if none opens at the start that is an error, unless `wait`.

        With `track`, each detection has a `tracker_id`. `every`, a number or "auto", tracks too, and runs the detector
        only on some frames. The other options are those of `detrt run`.

        Example:
            for frame, found in detect.stream("rtsp://camera/stream1", every="auto"):
                print(frame.utc, found.tracker_id, found.labels)
        """
        names = [source] if isinstance(source, str | Path | int) else source
        settings = SourceSettings().updated(
            resolution=resolution, fps=fps, flip=flip, timeout=timeout, hardware=hardware
        )
        tracking = TrackingOptions(track=track, every=every, look_ahead=look_ahead)
        return self._stream(Feeds(find_sources(map(str, names), settings), wait), tracking)

    def results(self, feeds: Feeds, tracking: TrackingOptions | None = None) -> Generator[list[Result], None, None]:
        """The pipeline that `stream` and `detrt run` share. One list for each batch, empty while no frame comes."""
        with naming_keywords(RunArguments):
            submit = partial(self._submit, live=feeds.live)
            if not (tracking and tracking.tracks):
                yield from Pipeline(
                    feeds, self.manifest, submit, lambda source: [self._limits, *self._stages_for(source)]
                ).results()
                return
            from detrt.tracking.follower import Interest  # SciPy is slow to import
            from detrt.tracking.pipeline import TrackingPipeline

            manifest = self.manifest
            interest = Interest(manifest.labels, self._class_filter.wanted, self._confidence)
            pipeline = TrackingPipeline(
                feeds, manifest, submit, self._stages_for, self._limits.check, tracking, interest
            )
            yield from pipeline.results()

    @naming_keywords(RunArguments)
    def close(self) -> None:
        """Frees the model. Leaving a `with` block does the same."""
        with self._lock:
            if self._model:
                self._model.close()
            self._closed = True

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._confidence = ConfidenceFilter(self.conf)  # or copy.copy would share it
        self._start_unloaded()

    def _start_unloaded(self) -> None:
        self._lock = threading.RLock()
        self._closed = False
        self._model: Model | None = None

    def _loaded(self) -> Model:
        return self._model or self._load(self._reference)

    @naming_keywords(RunArguments)
    def _load(self, model: str | Path) -> Model:
        with self._lock:
            self._require_open()
            if self._model:  # another thread came first
                return self._model
            loaded = Model(model, self._backend_name, self._like, precision=self._precision)
            with ExitStack() as on_failure:
                on_failure.callback(loaded.close)
                wanted = None if self._classes is None else class_mask(self._classes, loaded.manifest.labels)
                on_failure.pop_all()
            floor = loaded.manifest.score_threshold
            if self.conf < floor:
                log.warning("--conf is %g, but the model was exported to drop everything up to %g.", self.conf, floor)
            self._limits = LimitWarnings(loaded.manifest, self._confidence)
            self._class_filter = ClassFilter(wanted)
            self._model = loaded
            return loaded

    def _require_open(self) -> None:
        if self._closed:
            raise DetrtError("This Detector is closed. Make a new one.")

    def _submit(self, frames: Sequence[Image], live: bool = False) -> Pending:
        with self._lock:
            self._require_open()
            return self._loaded().submit(frames, live)

    def _collect(self, pending: Pending) -> Detections:
        try:
            return self._filter(pending()[0])
        except DetrtError as error:
            _raise_with_keywords(error)

    def _filter(self, found: Detections) -> Detections:
        """What the stages do, for a frame that has no source."""
        self._limits.check(found)
        return self._class_filter.apply(self._confidence.apply(found))

    def _stages_for(self, source: Source) -> list[Stage]:
        """The pipeline's stages, in order. One that keeps state for its source is made anew here."""
        return [self._class_filter, self._confidence, StatusUpdate()]

    def _stream(self, feeds: Feeds, tracking: TrackingOptions) -> Generator[tuple[Frame, Detections], None, None]:
        with closing(self.results(feeds, tracking)) as batches:
            for batch in batches:
                for result in batch:
                    frame = result.frame if result.detected else replace(result.frame, detected=False)
                    yield frame, result.found
        with naming_keywords(RunArguments):
            feeds.raise_failures()


def _raise_with_keywords(error: DetrtError) -> NoReturn:
    """For the per-frame methods, where `try` costs nothing and a context manager would."""
    with naming_keywords(RunArguments):
        raise error


@naming_keywords(RunArguments)
def _checked_conf(conf: float | None) -> float:
    """None stands for the default, as it does for every option."""
    checked = DetectorOptions(conf=conf).conf
    return DEFAULT_CONF if checked is None else checked


def _listed_classes(classes: Iterable[str | int] | int | None) -> list[str | int] | None:
    if classes is None:
        return None
    return [classes] if isinstance(classes, str | int) else list(classes)


def _listed_sizes(like: Size | Sequence[Size] | None) -> list[Size]:
    if like is None:
        return []
    return [(width, height) for width, height in np.reshape(like, (-1, 2)).tolist()]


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
