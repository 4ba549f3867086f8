"""Every verb and the Python API, over frame sizes, batches, and empty and crowded scenes.

python -m benchmarks.verbs IMAGES --weights person.pth [--short-side 320]

A crowded frame is four of IMAGES in which the model finds most. The small default input keeps inference from
hiding everything else. Commands are timed whole, start-up included, on a folder of 16 frames.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.process import timed
from detrt import Detector
from detrt.evaluation.latency import take_turns
from detrt.video.sources import list_images, read_image

DETRT, FRAMES = (sys.executable, "-m", "detrt"), 16


def seconds(*arguments: object) -> str:
    done = timed(*DETRT, *arguments)
    return f"{done.seconds:.1f} s" + ("" if done.ok else " (refused)")


def to_first_line(*arguments: object) -> float:
    began = time.perf_counter()
    with subprocess.Popen([*DETRT, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline()
        taken = time.perf_counter() - began
        process.stdout.read()
    return taken


def start_up(model: str, image: Path) -> None:
    for title, arguments in ("--help", ["--help"]), (f"{model}, cached, to its first frame", ["run", model, image]):
        times = [to_first_line(*arguments) for _ in range(6)][1:]
        print(f"{title}: median {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


def write_scene(folder: Path, size: tuple[int, int], busy: list[np.ndarray]) -> list[np.ndarray]:
    random, frames = np.random.default_rng(0), []
    for number in range(FRAMES):
        if busy:
            tiles = [cv2.resize(busy[i], (size[0] // 2, size[1] // 2)) for i in random.choice(len(busy), 4, False)]
            frames.append(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]))
        else:
            frames.append(cv2.resize(random.integers(100, 140, (2, 2, 3), np.uint8), size))
        cv2.imwrite(str(folder / f"{number}.jpg"), frames[-1])
    return frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--short-side", default="320")
    args = parser.parse_args()
    paths, busy = list_images([args.images]), []
    start_up("detr-resnet-50", paths[0])
    with tempfile.TemporaryDirectory() as scratch:
        for batch in 1, 8:
            model, out = Path(scratch, "a.onnx"), Path(scratch, "out")
            export = seconds("export", args.weights, "--short-side", args.short_side, "--batch", batch, "-o", model)
            print(f"batch {batch}: export {export}, build {seconds('build', model, '--target', 'sm86')}", flush=True)
            with Detector(model) as detect:
                busy = busy or sorted(map(read_image, paths[:64]), key=lambda image: -len(detect(image)))[:12]
                for size in (320, 240), (1920, 1080), (3840, 2160):
                    for scene in "empty", "crowded":
                        folder = Path(tempfile.mkdtemp(dir=scratch))
                        frames = write_scene(folder, size, busy if scene == "crowded" else [])
                        found = statistics.mean(map(len, detect.batch(frames)))
                        api = take_turns({"": detect.batch}, [frames], 0)[""][0] / FRAMES
                        cells = {
                            "run": seconds("run", model, folder, "-o", f"{out}/", "-o", f"{out}.jsonl"),
                            "eval": seconds("eval", model, "--against", model, "--data", folder, "--worst", out),
                            "bench": seconds("bench", model, "--source", folder, "--seconds", 0.1),
                        }
                        if scene == "crowded":
                            cells["calibrate"] = seconds("calibrate", model, folder, "--int8-share", 1)
                        text = ", ".join(f"{verb} {cell}" for verb, cell in cells.items())
                        print(
                            f"  {size[0]}x{size[1]} {scene} ({found:.0f} found): Detector {api:.0f} ms a frame, {text}",
                            flush=True,
                        )


if __name__ == "__main__":
    main()
