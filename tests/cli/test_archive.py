import os
import runpy
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from detrt.core.cache import cache_dir
from tests.doubles.bindings import require
from tests.doubles.machine import ROOT
from tests.support.cameras import dead_port
from tests.support.commands import lines, write_video


def test_two_ray_workers_give_what_run_gives(detrt, tiny_onnx, tmp_path):
    require(find_spec("ray"), "Ray is not installed")
    import pyarrow.parquet

    (videos := tmp_path / "videos/day 2").mkdir(parents=True)
    for path, count in (videos / "a.mp4", 5), (videos / "b.MKV", 3), (videos.parent / "a.mp4", 4):
        write_video(path, count, (240 + count * 2, 160))
    # The example sees to this file itself. This one, and the dead proxy, are in case it ever fails to.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with dead_port() as port, tempfile.TemporaryDirectory() as short:  # a socket's path may have 107 bytes
        nowhere = f"http://127.0.0.1:{port.getsockname()[1]}"
        env = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
        env |= {"RAY_PROMETHEUS_HOST": nowhere, "http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}
        env |= {"CUDA_VISIBLE_DEVICES": "", "RAY_memory_monitor_refresh_ms": "0"}  # other tests may fill the memory
        command = [sys.executable, ROOT / "examples/archive.py", tiny_onnx, "videos", "out", "--workers", "2"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | env, check=True, timeout=600)

    detrt("run", tiny_onnx, tmp_path / "videos/**", "-o", "run.jsonl")
    expected = [
        {key: line[key] for key in ("source", "frame", "time")} | found
        for line in lines(tmp_path / "run.jsonl")
        for found in line["detections"]
    ]
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(rows, key=lambda row: (row["source"], row["frame"], -row["confidence"])) == expected
    assert len({row["source"] for row in rows}) == 3


def test_the_example_tells_ray_that_it_is_in_no_cloud(tmp_path, monkeypatch):
    """No Ray starts here, and the function that would ask the metadata addresses is replaced."""
    require(find_spec("ray"), "Ray is not installed")
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    ray_home = runpy.run_path(str(ROOT / "examples/archive.py"))["ray_home"]
    from ray._common.usage import usage_lib

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "asked")

    def provider():
        return usage_lib.get_cluster_config_to_report(str(Path.home() / "ray_bootstrap_config.yaml")).cloud_provider

    with ray_home():
        assert provider() == "local"
        assert cache_dir() == tmp_path / ".cache/detrt"
    assert provider() == "asked"
