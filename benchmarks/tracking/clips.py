"""Labelled clips, with what DETR-R50 detects in every frame. That takes minutes, so it is kept in a folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from detrt import Detector
from detrt.api.models.backends import file_for
from detrt.core.detections import Detections, size_of
from detrt.video.sources import Frame, Source
from tests.doubles.replay_backend import ReplayBackend, fingerprint

MODEL = "detr-resnet-50"
PERSON = 1
LABELS = tuple("person" if index == PERSON else f"class {index}" for index in range(91))


@dataclass(frozen=True)
class Clip:
    video: Path  # its labels are beside it, in a .txt file
    cache: Path

    @property
    def name(self) -> str:
        return self.video.stem

    def frames(self) -> Iterator[Frame]:
        return Source.parse(str(self.video)).frames()

    @cached_property
    def first(self) -> Frame:
        return next(self.frames())

    @cached_property
    def model(self) -> Path:
        return file_for(MODEL, size_of(self.first.image), None)

    @cached_property
    def detections(self) -> list[Detections]:
        path = self.cache / f"{self.name}.npy"
        if not path.exists():
            with Detector(self.model, conf=0, backend="cpu") as detect:
                found = [each for _, each in detect.stream(self.video)]
            np.save(path, np.float32([np.column_stack([each.xyxy, each.confidence, each.class_id]) for each in found]))
        return [Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32), LABELS) for rows in np.load(path)]

    def replay(self, seconds: float) -> ReplayBackend:
        """A detector that gives the recorded detections, and takes so long over each frame."""
        path = self.cache / f"{self.name}.fingerprints.npy"
        if not path.exists():
            np.save(path, [fingerprint(frame.image) for frame in self.frames()])
        return ReplayBackend(dict(zip(np.load(path).tolist(), self.detections, strict=True)), LABELS, seconds)
