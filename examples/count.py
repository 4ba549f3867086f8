"""Tracks objects, and counts those that cross the middle of the frame with supervision.

pip install ".[supervision]"
python examples/count.py detr-resnet-50 cars.mp4 car,truck
"""

import sys

import supervision as sv

from detrt import Detector

model, source, classes = sys.argv[1:]
line = None

with Detector(model, classes=classes.split(",")) as detect:
    for frame, found in detect.stream(source, track=True):
        if line is None:
            height, width = frame.image.shape[:2]
            line = sv.LineZone(sv.Point(0, height / 2), sv.Point(width, height / 2), [sv.Position.CENTER])
        up, down = line.trigger(found.to_supervision())
        if up.any() or down.any():
            print(f"{frame.time:.1f} s: {line.in_count} up, {line.out_count} down", flush=True)
