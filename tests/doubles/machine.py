"""An environment in which unmodified detrt, with the real cuda-bindings or pycuda, finds an emulated GPU.

To run any command there: python -m tests.doubles.machine 11.4 COMMAND...
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.doubles.bindings import VERSIONS
from tests.doubles.host_driver import host_library

ROOT = Path(__file__).parents[2]


def emulated_machine(folder, tensorrt):
    """`tensorrt` is a version of the bindings, "rtx", or the text of a module to stand in for it."""
    folder.mkdir(exist_ok=True)
    (folder / "libcuda.so.1").symlink_to(host_library())
    (folder / "nvidia-smi").symlink_to("/bin/true")
    name = "tensorrt_rtx" if tensorrt == "rtx" else "tensorrt"
    double = f"from tests.doubles.tensorrt_double import install\ninstall({name!r}, {tensorrt!r})"
    (folder / f"{name}.py").write_text(double if tensorrt in (*VERSIONS, "rtx") else tensorrt)
    # pycuda links to hundreds of driver functions that it will not call.
    (folder / "sitecustomize.py").write_text("import os, sys\nsys.setdlopenflags(os.RTLD_LAZY)")
    toolkit = [str(path) for path in Path(sys.prefix).glob("lib/*/site-packages/nvidia/cu13/bin")]
    return {
        "PATH": os.pathsep.join([str(folder), *toolkit, os.environ["PATH"]]),
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "CUDA_VISIBLE_DEVICES": "0",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | emulated_machine(Path(scratch), sys.argv[1])))
