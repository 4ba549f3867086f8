"""Tracking and `--every auto` beside their peers, with DETR-R50 on labelled clips.

python -m benchmarks.tracking FOLDER --cache DIR [--only trackers,accuracy,cost,speed,cameras] [--detectors 0,4,35]

FOLDER has NAME.mp4 and MOTChallenge labels in NAME.txt. Only people are scored. The first run detects every frame.
`speed` needs OpenVINO. A detector of 0 ms is the real model; the others are doubles that replay its detections.
"""

import argparse
import itertools
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import av
import cv2
import numpy as np

from benchmarks.tracking import cameras, commands, peers
from benchmarks.tracking.clips import LABELS, PERSON, Clip
from detrt import Detector
from detrt.core.detections import Detections
from detrt.datasets.mot import TrackLabels
from detrt.evaluation.hota import score_tracks
from detrt.runtime.pipeline import Result
from detrt.runtime.stages import ConfidenceFilter
from detrt.tracking.follower import Follower, Interest
from detrt.tracking.schedule import AutoSchedule
from detrt.video.status import Status

DEARER_THAN_CARRYING = 0.008  # seconds
CPU_DETECTOR_MS = 550
OBJECTS = 20  # the best detections, of any class, with which the cost is measured


def scores(clip: Clip, found: Sequence[Detections], start: int = 0) -> np.ndarray:
    """AP and HOTA, of the frames from `start` on."""
    labels = TrackLabels.load(clip.video.with_suffix(".txt"))
    figures = score_tracks(replace(labels, frame=labels.frame - start), found[start:])
    return np.array([figures["ap"], figures["hota"]])


def jitter(found: Sequence[Detections]) -> float:
    """By how many pixels a box's edge strays from halfway between its last and next places, on average."""
    boxes = [dict(zip(each.tracker_id.tolist(), each.xyxy, strict=True)) if len(each) else {} for each in found]
    strays = []
    for last, now, following in zip(boxes, boxes[1:], boxes[2:], strict=False):
        strays += [now[id_] - (last[id_] + following[id_]) / 2 for id_ in last.keys() & now.keys() & following.keys()]
    return float(np.abs(strays).mean())


def describe(clip: Clip, found: Sequence[Detections]) -> str:
    """detrt's settings were chosen on the first half of each clip."""
    whole = scores(clip, found)
    late = scores(clip, found, len(found) // 2)
    return "AP {:.1f}, HOTA {:.1f}; second half {:.1f}, {:.1f}; jitter {:.2f}".format(*whole, *late, jitter(found))


def tracked_by_us(clip: Clip, conf: float = 0.5, **options: object) -> tuple[list[Detections], float]:
    """The tracks, and the number of frames for each detection."""
    backend = clip.replay(DEARER_THAN_CARRYING)
    with (
        mock.patch("detrt.api.models.backends.open_backend", return_value=backend),
        Detector("none.onnx", conf, classes=[PERSON], backend="cpu") as detect,
    ):
        results = [(frame.detected, found) for frame, found in detect.stream(clip.video, **options)]
    detected, found = zip(*results, strict=True)
    return list(found), len(detected) / sum(detected)


def compare_trackers(clip: Clip) -> None:
    for name, floor in itertools.product(peers.TRACKERS, peers.FLOORS):
        print(f"  {name:9} given detections over {floor}: {describe(clip, peers.on_every_frame(name, clip, floor))}")
    found, _ = tracked_by_us(clip, peers.FLOORS[-1], track=True, look_ahead=False)
    print(f"  detrt --conf {peers.FLOORS[-1]} --no-look-ahead: {describe(clip, found)}")


def compare_accuracy(clip: Clip) -> None:
    for look_ahead, every in itertools.product((True, False), (1, "auto")):
        found, gap = tracked_by_us(clip, every=every, look_ahead=look_ahead)
        print(f"  detrt, {look_ahead=!s:5} {every=!s:4} detects 1 in {gap:.1f}: {describe(clip, found)}")
    stride, how, found = peers_best(clip)
    print(f"  ByteTrack, every {stride}, {how}: {describe(clip, found)}")


@cache
def peers_best(clip: Clip) -> tuple[int, str, list[Detections]]:
    """The longest stride within 1 AP of its own every-frame run, judged by the very labels."""

    def run(stride: int, how: str) -> list[Detections]:
        given = [None if index % stride else found for index, found in enumerate(clip.detections)]
        return list(peers.with_stride(given, clip.first.rate, stride, how == "extrapolated"))

    runs = {(stride, how): run(stride, how) for stride in range(1, 7) for how in ("held", "extrapolated")}
    ap = {key: scores(clip, found)[0] for key, found in runs.items()}
    print("  ByteTrack's AP:", ", ".join(f"{stride} {how} {value:.1f}" for (stride, how), value in ap.items()))
    best = max((key for key in runs if ap[key] >= ap[1, "held"] - 1), key=lambda key: (key[0], ap[key]))
    return *best, runs[best]


def export_stock_model(clip: Clip) -> None:
    import torch

    from tests.support.peers import transformers_model

    model = transformers_model()[0]
    forward = model.forward
    model.forward = lambda pixels: forward(pixels)[:2]
    example = torch.zeros(1, 3, *commands.stock_size(clip.first.image)[::-1])
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), commands.stock_model(clip), opset_version=17, dynamo=False)


def excerpt(video: Path, frames: int, folder: Path) -> Path:
    """The first packets, copied as they are."""
    path = folder / video.name
    with av.open(str(video)) as source, av.open(str(path), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in itertools.islice(source.demux(video=0), frames):
            packet.stream = stream
            target.mux(packet)
    return path


def compare_speed(clip: Clip, milliseconds: float, real_frames: int | None) -> None:
    """Whole commands, start-up included, in turns. The quick ones run three times."""
    stride, how, _ = peers_best(clip)
    clip.replay(0)
    if not milliseconds and not commands.stock_model(clip).exists():
        export_stock_model(clip)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.jsonl")
        video = excerpt(clip.video, real_frames, Path(folder)) if real_frames and not milliseconds else clip.video
        shared = [video, clip.cache, milliseconds, output]
        ours = ["benchmarks.tracking.commands", "ours", *shared]
        if not milliseconds:
            ours = ["detrt", "run", clip.model, video, "--backend", "cpu", "-o", output]
        ours += ["--every", "auto", "--classes", "person"]
        contenders = {
            f"ByteTrack, every {stride}": ["benchmarks.tracking.commands", "peer", *shared, stride, how],
            "detrt": ours,
            "detrt --no-look-ahead": [*ours, "--no-look-ahead"],
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        accuracy = {}
        for _, (name, command) in itertools.product(range(3 if milliseconds else 1), contenders.items()):
            output.unlink(missing_ok=True)
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", *map(str, command)], check=True, stderr=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - began)
            lines = map(json.loads, output.read_text().splitlines())
            accuracy[name] = [Detections.from_records(line["detections"], LABELS) for line in lines]
    rates = {name: len(accuracy[name]) / statistics.median(seconds) for name, seconds in times.items()}
    detector = f"{milliseconds:g} ms" if milliseconds else "real"
    for name, rate in rates.items():
        ratio = rate / next(iter(rates.values()))
        print(f"  {detector:6} {name:22} {rate:6.1f} frames/s, {ratio:.2f}x; {describe(clip, accuracy[name])}")


def measure_cost(clip: Clip) -> None:
    """All but decoding and the detector, on one thread, as an average over detected and carried frames."""
    cv2.setNumThreads(1)
    interest = Interest(LABELS, None, ConfidenceFilter(0.5))
    for looks_ahead in (True, False):
        schedule = AutoSchedule(clip.first.rate, looks_ahead, None)
        follower = Follower(interest, itertools.count(1), schedule, looks_ahead)
        seconds = 0.0
        objects = 0
        for frame, found in zip(clip.frames(), clip.detections, strict=True):
            result = Result(frame, found, found, Status(clip.name, live=False))
            began = time.thread_time()
            follower.advance(result)
            if follower.schedule.is_due:
                follower.correct(found[:OBJECTS])
            ready = follower.conclude(result)
            seconds += time.thread_time() - began
            objects += sum(len(each.candidates) for each in ready)
        count = len(clip.detections)
        print(f"  {looks_ahead=!s:5} {1000 * seconds / count:.2f} ms a frame, with {objects / count:.0f} tracks")
    cv2.setNumThreads(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the detections and the peer's model")
    parser.add_argument("--only", default="trackers,accuracy,cost,speed,cameras")
    parser.add_argument("--detectors", default="0,4,35", metavar="MS,MS")
    parser.add_argument("--real-frames", type=int, metavar="N", help="time the real model on only the first N frames")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("detrt").setLevel(logging.ERROR)
    args.cache.mkdir(parents=True, exist_ok=True)
    parts = args.only.split(",")
    detectors = [float(each) for each in args.detectors.split(",")]
    clips = [Clip(video, args.cache) for video in sorted(args.folder.glob("*.mp4"))]
    for clip in clips:
        print(f"{clip.name}: {len(clip.detections)} frames at {clip.first.rate:g} FPS")
        for part, measure in {"trackers": compare_trackers, "accuracy": compare_accuracy, "cost": measure_cost}.items():
            if part in parts:
                measure(clip)
        for milliseconds in detectors if "speed" in parts else ():
            compare_speed(clip, milliseconds, args.real_frames)
    if "cameras" in parts:
        print(f"Eight cameras at {cameras.RATE} FPS, of which one shows {clips[-1].name}")
        cameras.compare(clips[-1], [each or CPU_DETECTOR_MS for each in detectors])


if __name__ == "__main__":
    main()
