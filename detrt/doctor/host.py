"""The machine, JetPack, and the Python packages."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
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
        jetson = Jetson(root)
        facts = jetson.facts()
        yield _jetpack(root, facts["driver"])
        yield _power_mode(jetson, facts["power_mode"])
    if memory := host_memory(root):
        yield _memory(memory)
    yield _cache()


def _memory(sizes: Mapping[str, int]) -> Finding:
    total = sizes["MemTotal"] / _GB
    free = sizes["MemAvailable"] / _GB
    swap = sizes["SwapTotal"] / _GB
    text = f"{total:.1f} GB, {free:.1f} GB available, {swap:.1f} GB of swap"
    if free + swap < 4:
        return Finding("Memory", text, "note", "A build may run out. Close other programs, or add swap.")
    return Finding("Memory", text)


def _jetpack(root: Path, driver: str | None) -> Finding:
    board = "a Jetson"
    with suppress(OSError):
        board = (root / "proc/device-tree/model").read_text().rstrip("\0")
    release = tuple(map(int, re.findall(r"\d+", driver or "")))
    name = next((name for first, name in reversed(_JETPACKS.items()) if release >= first), "unknown")
    text = f"{name} ({driver or 'no release is stated'}) on {board}"
    if release and release < _FIRST_SUPPORTED:
        cure = "Flash JetPack 6.1 or later, which needs an Orin or a Thor. Until then, add --backend cpu."
        return Finding("JetPack", text, "problem", cure)
    return Finding("JetPack", text)


def _power_mode(jetson: Jetson, mode: str | None) -> Finding:
    modes = jetson.power_modes()
    fastest = next((number for number, name in modes.items() if name.startswith("MAXN")), None)
    if mode and fastest and mode != modes[fastest]:
        cure = f"For the most speed, if the supply and cooling allow it: sudo nvpmodel -m {fastest}"
        return Finding("Power mode", mode, "note", cure)
    return Finding("Power mode", mode or "unknown")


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
