"""NVIDIA's real TensorRT bindings, imported over empty libraries.

`python -m tests.doubles.bindings` installs those that have a wheel for this Python, as `make test` does.
"""

import ctypes
import importlib.util
import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from detrt.core.files import atomic
from tests.doubles.host_driver import BUILD


class Wheels(NamedTuple):
    requirement: str
    newest_python: tuple[int, int]
    machines: tuple[str, ...] = ("x86_64",)


VERSIONS = {
    "10.3": Wheels("tensorrt-cu12-bindings==10.3.0", (3, 12)),
    "10.16": Wheels("tensorrt-cu13-bindings==10.16.1.11", (3, 13), ("x86_64", "aarch64")),
    "11.4": Wheels("tensorrt-cu13-bindings==11.4.0.106", (3, 14), ("x86_64", "aarch64")),
    "11.5": Wheels("tensorrt-cu12-bindings==11.5.0.63", (3, 14)),
}


def has_wheel(version):
    wheels = VERSIONS[version]
    return sys.version_info[:2] <= wheels.newest_python and platform.machine() in wheels.machines


def folder_of(version):
    return Path(sys.prefix) / "tensorrt-bindings" / version / "tensorrt_bindings"


def require(condition, reason):
    """What CI installs may be missing elsewhere, but is never skipped in CI."""
    import pytest

    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_bindings(version):
    """`.ci/jetpack` runs the tests that have a release 10 in their id, so no other test may need one."""
    import pytest

    if version.startswith("10."):
        assert version in os.environ["PYTEST_CURRENT_TEST"], f"make {version} a parameter, or .ci/jetpack misses this"
    if not has_wheel(version) and not folder_of(version).exists():
        here = f"Python {sys.version_info.major}.{sys.version_info.minor} on {platform.machine()}"
        pytest.skip(f"TensorRT {version} has no bindings for {here}")
    require(folder_of(version).exists(), f"TensorRT {version}'s bindings are not installed; make setup does that")


def install(version):
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"
    subprocess.run([*pip, "--target", folder_of(version).parent, VERSIONS[version].requirement], check=True)


def _load_link_stubs(extension):
    def output(*command):
        return subprocess.run([*command, extension], capture_output=True, text=True, check=True).stdout

    factories = re.findall(r" U (\w+_INTERNAL|get\w*(?:Registry|Version)|initLibNv\w+)\n", output("nm", "-D", "-u"))
    source = "".join(f"void* {name}() {{ return 0; }}\n" for name in factories)
    BUILD.mkdir(parents=True, exist_ok=True)
    for soname in re.findall(r"\[(libnv.+)\]", output("readelf", "-d")):
        if not (BUILD / soname).exists():
            with atomic(BUILD / soname) as draft:
                command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", f"-Wl,-soname,{soname}", "-o", draft]
                subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(str(BUILD / soname))


@cache
def real_bindings(version):
    """Classes, enums and signatures are real. Builders and runtimes cannot be made."""
    _load_link_stubs(folder_of(version) / "tensorrt.so")
    name = f"tensorrt_bindings_{version.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, folder_of(version) / "__init__.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


if __name__ == "__main__":
    for release in filter(has_wheel, VERSIONS):
        if not folder_of(release).exists():
            install(release)
