"""NVIDIA's real TensorRT bindings, imported over empty libraries. `make test` installs them."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from detrt.core.files import atomic
from tests.doubles.host_driver import BUILD

VERSIONS = ("10.3", "10.16", "11.4")


def folder_of(version):
    return Path(sys.prefix) / "tensorrt-bindings" / version / "tensorrt_bindings"


def require(condition, reason):
    """What CI installs may be missing elsewhere, but is never skipped in CI."""
    import pytest

    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_bindings(version):
    require(folder_of(version).exists(), f"TensorRT {version} has no bindings installed for this platform")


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
