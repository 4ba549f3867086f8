"""Frame to boxes: detrt beside every peer on this machine, with the same weights, frames and size, taking turns.

python -m benchmarks.peers [--source VIDEO] [--weights person.pth] [--data instances.json] [--frame 1920x1080]

With a GPU it times that, and otherwise the CPU. With no --weights, both models have seeded weights, and nothing
is downloaded. A peer that fails is reported and left out.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2
import torch

from benchmarks.peers import cpu, gpu, kernels, subjects
from detrt.core.detections import Detections, Image, size_of
from detrt.core.files import SAMPLE_PHOTO
from detrt.core.matching import drift
from detrt.core.options import parse_size
from detrt.cuda.machine import has_nvidia_gpu, open_driver
from detrt.datasets.coco import Dataset
from detrt.evaluation.precision import Scored
from detrt.video.sources import Source, read_image
from tests.support import peers as common

Detect = Callable[[Image], Detections]


def race(
    makers: Mapping[str, Callable[[], Detect]],
    subject: subjects.Subject,
    frames: Sequence[Image],
    data: Dataset | None,
    strict: bool,
) -> None:
    """With `strict`, a peer's failure is an error too."""
    contenders = {}
    for name, make in makers.items():
        print(f"  preparing {name}", flush=True)
        try:
            (detect := make())(frames[0])
            contenders[name] = detect
        except Exception as error:
            if name.startswith("detrt") or strict:
                raise
            print(f"  {name} failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    distinct, size = frames[:4], size_of(frames[0])
    expected = [subject.run(subject.model, "cpu")(frame) for frame in distinct]
    notes = {
        name: f"drift {drift(zip(expected, map(detect, distinct), strict=True)):.4f}"
        for name, detect in contenders.items()
    }
    for name, detect in contenders.items() if data else ():
        images = map(read_image, data.images.values())  # stretched, since the stock exports take one size
        found = [detect(cv2.resize(image, size)).rescaled(size, size_of(image)) for image in images]
        notes[name] += f", AP {Scored(data, data.category_ids(subject.family.labels), found).figures['ap']:.2f}"
    common.interleave(contenders, frames, min(len(frames), 2 + len(frames) // 25), notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", help="a video; by default the bundled photo")
    parser.add_argument("--weights", type=Path, help=f"a state dict for {common.FASTER_RCNN}; DETR is then the Hub's")
    parser.add_argument("--data", type=Path, help="a COCO file, for each contender's AP")
    parser.add_argument("--frame", default="1920x1080", metavar="WxH", help="the frames are resized to this")
    parser.add_argument("--count", type=int, help="frames to time; by default 200 on a GPU and 12 on the CPU")
    parser.add_argument("--only", choices=["faster_rcnn", "detr"])
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16", help="on a GPU; the CPU takes FP32")
    parser.add_argument("--compile", action="store_true", help="on a GPU, add torch.compile, which takes minutes")
    parser.add_argument("--cpu", action="store_true", help="time the CPU even if there is a GPU")
    parser.add_argument("--rehearse", action="store_true", help="tiny, on the emulated GPU; the times mean nothing")
    args = parser.parse_args()
    on_gpu = args.rehearse or (has_nvidia_gpu() and not args.cpu)
    count = args.count or (1 if args.rehearse else 200 if on_gpu else 12)
    images = [read_image(SAMPLE_PHOTO)]
    if args.source:
        images = [frame.image for frame in itertools.islice(Source.parse(args.source).frames(), 0, 12 * 24, 12)]
    frames = list(itertools.islice(itertools.cycle([cv2.resize(x, parse_size(args.frame)) for x in images]), count))
    data = Dataset.load(args.data) if args.data else None
    if args.rehearse:
        from tests.doubles.host_driver import HostDriver
    driver, device = (HostDriver(), "cpu") if args.rehearse else (on_gpu and open_driver(), "cuda")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False

    for kind in [args.only] if args.only else ["faster_rcnn", "detr"]:
        subject = getattr(subjects, kind)(args.weights, 96 if args.rehearse else 800, frames[0])
        precision = args.precision if on_gpu else "fp32"
        print(f"{kind}, {precision}: {count} frames of {args.frame} on {subject.canvas}; median (range)", flush=True)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if on_gpu:
                makers = gpu.contenders(subject, folder, stack, driver, device, precision, args.compile)
            else:
                makers = cpu.contenders(subject, folder)
            race(makers, subject, frames, data, strict=args.rehearse)
        if on_gpu and kind == "faster_rcnn" and not args.compile:
            kernels.race(subject, frames, driver, device, precision == "fp16")


if __name__ == "__main__":
    main()
