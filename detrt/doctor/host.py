"""The machine, JetPack, and the Python packages."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import detrt
from detrt.core.cache import cache_dir, size_limit
from detrt.core.errors import install_command
from detrt.cuda.machine import host_memory, is_jetson
from detrt.doctor.findings import Finding
from detrt.evaluation.sensors.jetson import Jetson

_GB = 1 << 30
_JETPACKS = {(32, 0): "4", (34, 0): "5", (36, 0): "6.0", (36, 4): "6.1 or 6.2", (38, 0): "7"}  # from this release on
_FIRST_SUPPORTED = (36, 4)


def machine(root: Path = Path("/")) -> Iterator[Finding]:
    yield Finding("detrt", f"{detrt.__version__} in {Path(detrt.__file__).parent}")
    yield Finding("Python", f"{platform.python_version()} at {sys.executable}")
    system = platform.system()
    with suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    yield Finding("Platform", f"{system}, {platform.machine()}, kernel {platform.release()}, {os.cpu_count()} cores")
    if is_jetson():
        yield from _jetson(root)
    if memory := host_memory(root):
        total, free, swap = (memory[name] / _GB for name in ("MemTotal", "MemAvailable", "SwapTotal"))
        text = f"{total:.1f} GB, {free:.1f} GB available, {swap:.1f} GB of swap"
        if free + swap < 4:
            yield Finding("Memory", text, "note", "A build may run out. Close other programs, or add swap.")
        else:
            yield Finding("Memory", text)
    yield _cache()


def _jetson(root: Path) -> Iterator[Finding]:
    jetson = Jetson(root)
    facts = jetson.facts()
    board = "a Jetson"
    with suppress(OSError):
        board = (root / "proc/device-tree/model").read_text().rstrip("\0")
    release = tuple(map(int, re.findall(r"\d+", facts["driver"] or "")))
    name = next((name for first, name in reversed(_JETPACKS.items()) if release >= first), "unknown")
    text = f"{name} ({facts['driver'] or 'no release is stated'}) on {board}"
    if release and release < _FIRST_SUPPORTED:
        cure = "Flash JetPack 6.1 or later, which needs an Orin or a Thor. Until then, add --backend cpu."
        yield Finding("JetPack", text, "problem", cure)
    else:
        yield Finding("JetPack", text)
    mode = facts["power_mode"]
    modes = jetson.power_modes()
    fastest = next((number for number, name in modes.items() if name.startswith("MAXN")), None)
    if mode and fastest and mode != modes[fastest]:
        cure = f"For the most speed, if the supply and cooling allow it: sudo nvpmodel -m {fastest}"
        yield Finding("Power mode", mode, "note", cure)
    else:
        yield Finding("Power mode", mode or "unknown")


def _cache() -> Finding:
    cure = "Set DETRT_CACHE to a folder that you can write to, with 2 GB free."
    folder = cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return Finding("Cache", str(error), "problem", cure)
    if not os.access(folder, os.W_OK):
        return Finding("Cache", f"{folder} is read-only", "problem", cure)
    free = shutil.disk_usage(folder).free / _GB
    text = f"{folder}, {free:.1f} GB free, limited to {size_limit() / 1e9:g} GB"
    return Finding("Cache", text, "note", cure) if free < 2 else Finding("Cache", text)


def packages() -> Iterator[Finding]:
    for title, name in ("numpy", "numpy"), ("ONNX", "onnx"), ("ONNX Runtime", "onnxruntime"):
        try:
            yield Finding(title, import_module(name).__version__)
        except Exception as error:  # a mismatched binary fails in many ways
            wanted = '"numpy<2"' if name == "numpy" and is_jetson() else name  # for JetPack's OpenCV
            cure = f"Run: {sys.executable} -m pip install --force-reinstall --no-deps {wanted}"
            yield Finding(title, f"does not load ({error})", "problem", cure)
    try:
        yield Finding("PyTorch", f"{metadata.version('torch')}, torchvision {metadata.version('torchvision')}")
    except metadata.PackageNotFoundError:
        cure = f"Only to export here, or to run a model by name: {install_command('export')}"
        yield Finding("PyTorch", "not installed", "note", cure)
