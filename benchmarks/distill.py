"""Students of DETR-R50 against their teacher and the best peer, on clips with MOTChallenge labels beside them.

python -m benchmarks.distill train FOLDER VIDEO [OPTION OF detrt distill]...
python -m benchmarks.distill score FOLDER VIDEO...

`train` runs `detrt distill` on a clip's first two thirds. `score` judges each student in FOLDER on evenly spaced frames
of each clip's last quarter. The peer is the teacher's stock export in OpenVINO's INT8, at the smallest size that stays
within 1 AP on those very frames; it needs openvino and nncf. All that is slow is kept in FOLDER.
"""

import argparse
import json
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.peers.budget import Detect, Stock
from benchmarks.tracking.clips import LABELS, MODEL
from detrt import Detector
from detrt.api.models.backends import file_for
from detrt.core.detections import Detections, Image, size_of
from detrt.core.files import sha256
from detrt.datasets.mot import TrackLabels
from detrt.datasets.sampling import evenly
from detrt.distillation.footage import Shot
from detrt.distillation.judging import Examination
from detrt.distillation.lesson import Lesson
from detrt.distillation.roles import Roles
from detrt.distillation.teacher import Looks
from detrt.evaluation.hota import score_frames
from detrt.evaluation.precision import Scored, difference
from detrt.evaluation.verdict import change_by_drift
from detrt.graph.model import load_model
from detrt.training.examples import mirrored_boxes
from detrt.video.sources import Source
from tests.support import peers

FRAMES = 32  # of the last quarter
CALIBRATION_FRAMES = 12
PEER_SIDES = (352, 480, 544, 608, 672, 736, 800)
MAX_DROP = 1.0
_REORDERED = 4  # packets, by which decoding may run ahead of showing


def people(found: Detections) -> Detections:
    """As the one class of a model that knows no other."""
    found = replace(found, class_names=found.class_names or LABELS)
    found = found[found.labels == "person"]
    return replace(found, class_id=np.zeros(len(found), np.int32), class_names=("person",))


class LabelledClip:
    def __init__(self, video: Path, folder: Path) -> None:
        self.video = video
        self.name = video.stem
        self.folder = folder
        self.student = folder / f"{self.name}.onnx"
        self.labels = TrackLabels.load(video.with_suffix(".txt"))
        self.length = int(self.labels.frame[-1]) + 1
        self.last_quarter = range(3 * self.length // 4, self.length)

    def beginning(self) -> Path:
        """The first two thirds, copied without decoding."""
        path = self.folder / f"{self.name}-beginning.mp4"
        with av.open(str(self.video)) as source, av.open(str(path), "w") as copy:
            stream = copy.add_stream_from_template(source.streams.video[0], opaque=True)
            for packet in islice(source.demux(video=0), 2 * self.length // 3 - _REORDERED):
                packet.stream = stream
                copy.mux(packet)
        return path

    def images(self, indices: Iterable[int]) -> dict[int, Image]:
        wanted = set(indices)
        frames = islice(Source.parse(str(self.video)).frames(), max(wanted) + 1)
        return {frame.index: frame.image for frame in frames if frame.index in wanted}

    @cached_property
    def frames(self) -> dict[int, Image]:
        return self.images(evenly(self.last_quarter, FRAMES))

    @cached_property
    def teacher(self) -> Path:
        path = self.folder / "teacher-{}x{}.onnx".format(*size_of(next(iter(self.frames.values()))))
        if not path.exists():
            path.write_bytes(file_for(MODEL, Source.parse(str(self.video)).frame_size(), None).read_bytes())
        return path

    def found(self, name: str, make: Callable[[], Detect]) -> list[Detections]:
        path = self.folder / f"{self.name}-{name}.pickle"
        if not path.exists():
            path.write_bytes(pickle.dumps([people(found) for found in map(make(), self.frames.values())]))
        return pickle.loads(path.read_bytes())

    def found_by(self, model: Path) -> list[Detections]:
        return self.found(sha256(model)[:12], partial(detector, model))

    def scored(self, found: Sequence[Detections]) -> Scored:
        return score_frames(self.labels, dict(zip(self.frames, found, strict=True)))

    @cached_property
    def examination(self) -> Examination:
        """As if `distill` had held out the scored frames."""
        shots = [Shot(Path(str(index)), size_of(image)) for index, image in self.frames.items()]
        mirrored = self.found("mirrored", lambda: partial(in_a_mirror, detector(self.teacher)))
        first = dict(zip(shots, self.found_by(self.teacher), strict=True))
        looks = Looks(first, dict(zip(shots, mirrored, strict=True)))
        return Examination.of(Lesson.of(Roles(shots, [], shots), looks, ("person",), None))

    def report(self, title: str, found: Sequence[Detections]) -> float:
        """Prints the true change in AP beside the two estimates, and returns it."""
        teacher = self.found_by(self.teacher)
        scored = self.scored(found)
        change = difference(scored, self.scored(teacher))
        agreement = self.examination.judge(found, MAX_DROP).change.ap
        estimates = f"by agreement {agreement:+.1f}, by drift {change_by_drift(found, teacher).ap:+.1f}"
        print(f"  {title:24} {scored.figures['ap']:.1f} AP, {change}; {estimates}", flush=True)
        return change.ap

    def peer(self, side: int) -> Detect:
        folder = self.folder / f"{self.name}-peers"
        if not folder.exists():
            folder.mkdir()
            for index, image in self.images(evenly(range(2 * self.length // 3), CALIBRATION_FRAMES)).items():
                cv2.imwrite(str(folder / f"{index}.png"), image)
        stock = Stock(load_model(self.teacher)[1], side, None, sorted(folder.glob("*.png")), folder)
        return partial(stock.detect, stock.openvino_int8())

    def best_peer_side(self, sides: Sequence[int]) -> int | None:
        for side in sides:
            if self.report(f"peer at {side}", self.found(f"peer-{side}", partial(self.peer, side))) >= -MAX_DROP:
                return side
        return None

    def report_tracking(self) -> None:
        with Detector(self.student, backend="cpu") as detect:
            began = time.perf_counter()
            results = [(frame.detected, found) for frame, found in detect.stream(self.video, every="auto")]
            rate = len(results) / (time.perf_counter() - began)
        ap = self.scored([results[index][1] for index in self.frames]).figures["ap"]
        share = np.mean([detected for detected, _ in results])
        print(f"  --every auto: {rate:.1f} frames a second with decoding, {share:.0%} detected, {ap:.1f} AP")


def detector(model: Path) -> Detect:
    return Detector(model, conf=0, backend="cpu")


def in_a_mirror(detect: Detect, image: Image) -> Detections:
    found = detect(cv2.flip(image, 1))
    return replace(found, xyxy=mirrored_boxes(found.xyxy, image.shape[1]))


def train(clip: LabelledClip, options: Sequence[str]) -> None:
    """The budget is lifted, so that a student is written whatever its verdict."""
    outputs = ["-o", clip.student, "--json", clip.student.with_suffix(".json")]
    command = ["distill", clip.teacher, "--data", clip.beginning(), "--classes", "person", "--max-drop", "100"]
    subprocess.run([sys.executable, "-m", "detrt", *command, *outputs, *options], check=True)


def score(clip: LabelledClip, students: Sequence[Path], sides: Sequence[int]) -> None:
    print(clip.name)
    clip.report("teacher", clip.found_by(clip.teacher))
    for student in students:
        clip.report(f"student of {student.stem}", clip.found_by(student))
    side = clip.best_peer_side(sides)
    if clip.student not in students:
        return
    result = json.loads(clip.student.with_suffix(".json").read_bytes())
    print("  its own estimate: {ap_change:+.1f} ({ap_change_low:+.1f} to {ap_change_high:+.1f})".format(**result))
    contenders = {f"student, {result['precision']}": detector(clip.student), "teacher, fp32": detector(clip.teacher)}
    if side:
        contenders[f"peer at {side}"] = clip.peer(side)
    peers.interleave(contenders, evenly(list(clip.frames.values()), 5), warm_up=1)
    clip.report_tracking()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["train", "score"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--sides", type=int, nargs="*", default=PEER_SIDES, help="the peer's short sides to try")
    args, options = parser.parse_known_args()
    args.folder.mkdir(exist_ok=True)
    students = [result.with_suffix(".onnx") for result in sorted(args.folder.glob("*.json"))]
    for clip in (LabelledClip(video, args.folder) for video in args.videos):
        if args.step == "train":
            train(clip, options)
        else:
            score(clip, students, args.sides)


if __name__ == "__main__":
    main()
