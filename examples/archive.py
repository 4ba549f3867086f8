"""Runs an archive of videos through Ray Data, into Parquet files with one row for each detection.

pip install ".[ray]"
python examples/archive.py model.onnx videos/ detections/ [--workers 2]

It starts Ray on this machine, or joins the cluster that RAY_ADDRESS names. Every machine needs detrt, and must see
the model, the videos and the output folder at the same paths.
"""

import argparse
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if os.environ.get("RAY_ADDRESS", "local") == "local":  # on any system, this keeps a Ray of one machine on loopback
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import ray

from detrt import Detector
from detrt.video.sources.media import media_kind


class Worker:
    """Ray sends each worker the pickled Detector, which loads the model there, once."""

    def __init__(self, detect: Detector) -> None:
        self.detect = detect

    def __call__(self, video: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for frame, found in self.detect.stream(video["path"]):
            for record in found.to_records():
                yield {"source": frame.source, "frame": frame.index, "time": round(frame.time, 6), **record}


@contextmanager
def ray_home() -> Iterator[None]:
    """Gives a Ray that starts here a home folder of its own, with a file that says that it is not in a cloud.

    With no such file, Ray asks the cloud providers' metadata addresses where it is, even with its statistics off.
    """
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # the workers keep your models and engines
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # and your packages
    real_home = str(Path.home())
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        os.environ["HOME"] = home
        try:
            yield
        finally:
            ray.shutdown()
            os.environ["HOME"] = real_home


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("videos", type=Path, help="a folder, with any subfolders")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--workers", type=int, help="default: one for each GPU, or else two on the CPU")
    parser.add_argument("--conf", type=float, default=0.5)
    args = parser.parse_args()
    videos = [
        {"path": str(path)}
        for path in sorted(args.videos.absolute().rglob("*"))
        if path.is_file() and media_kind(path) == "video"
    ]
    if not videos or args.output.exists():
        parser.error(f"{args.output} exists already" if videos else f"{args.videos} holds no videos")

    address = os.environ.get("RAY_ADDRESS") or "local"
    with ray_home() if address == "local" else nullcontext():
        ray.init(address, include_dashboard=False)
        detect_in(videos, args)


def detect_in(videos: list[dict[str, str]], args: argparse.Namespace) -> None:
    gpus = int(ray.cluster_resources().get("GPU", 0))
    workers = args.workers or gpus or 2
    ray.data.from_items(videos, override_num_blocks=len(videos)).flat_map(
        Worker,
        fn_constructor_args=[Detector(args.model, conf=args.conf, lazy=True)],  # this machine may have no GPU
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        num_cpus=0,  # or on a small machine the workers would leave none for writing
        num_gpus=1 / -(-workers // gpus) if gpus else 0,
    ).write_parquet(str(args.output.absolute()))


if __name__ == "__main__":
    main()
