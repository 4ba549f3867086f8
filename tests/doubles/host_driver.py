"""The driver interface on the emulated GPU in host_cuda/."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from detrt.core.errors import DetrtError
from detrt.core.files import atomic
from detrt.cuda.driver import CudaError, Device, Driver, Graph, bytes_at
from detrt.cuda.launchers import kernel_names, kernel_source

SOURCES = Path(__file__).with_name("host_cuda")
BUILD = Path(__file__).parents[2] / "build" / "doubles"
SANITIZE = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g")


@cache
def host_library(source=None, flags=()):
    """Compiles the kernels' own text, or a changed one, into a libcuda."""
    source = source or kernel_source()
    text = "".join([source, *flags, *(path.read_text() for path in sorted(SOURCES.iterdir()))])
    library = BUILD / f"host-cuda-{hashlib.sha256(text.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, atomic(library) as draft:
            rows = []
            for name in kernel_names(source):
                synchronises = bool(re.search(rf"__launch_bounds__\(.*\) {name}\(", source))
                rows.append(f'{{"{name}", kernel({name}, {int(synchronises)})}},\n')
            Path(folder, "kernels.cu").write_text(source)
            Path(folder, "kernel_table.inc").write_text("".join(rows))
            options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I", folder, *flags]
            options.append("-U_FORTIFY_SOURCE")  # which forbids a jump to another fiber's stack
            subprocess.run(["g++", *options, SOURCES / "driver.cpp", "-o", draft], check=True)
    return library


class HostDriver(Driver):
    def __init__(self, source=None, integrated=False):
        sanitized = "libasan" in os.environ.get("LD_PRELOAD", "")
        self.library = ctypes.CDLL(str(host_library(source, SANITIZE if sanitized else ())))
        self.device = Device("Emulated GPU", 86, integrated)
        self._context = self._new("cuDevicePrimaryCtxRetain", 0)

    def call(self, name, *args):
        args = [c_size_t(arg) if isinstance(arg, int) else arg for arg in args]
        if status := getattr(self.library, name)(*args):
            raise CudaError(f"{name} failed with {status}")

    def _new(self, name, *args):
        result = c_void_p()
        self.call(name, byref(result), *args)
        return result.value

    def last_upload(self):
        """The host address that the last upload read."""
        self.library.hostLastUpload.restype = c_void_p
        return self.library.hostLastUpload()

    def _push(self):
        self.call("cuCtxPushCurrent_v2", self._context)

    def _pop(self):
        self._new("cuCtxPopCurrent_v2")

    def bus_id(self):
        return "0000:01:00.0"

    def free_memory(self):
        return self._new("cuMemGetInfo_v2", byref(c_size_t()))

    def allocate(self, size):
        return self._new("cuMemAlloc_v2", size)

    def free(self, address):
        self.call("cuMemFree_v2", address)

    def allocate_pinned(self, size):
        return bytes_at(self._new("cuMemHostAlloc", size, 0), size)

    def free_pinned(self, pinned):
        self.call("cuMemFreeHost", pinned.ctypes.data)

    def register(self, memory):
        self.call("cuMemHostRegister_v2", memory.ctypes.data, memory.nbytes, 0)

    def unregister(self, memory):
        self.call("cuMemHostUnregister", memory.ctypes.data)

    def upload(self, address, pinned, stream):
        self.call("cuMemcpyHtoDAsync_v2", address, pinned.ctypes.data, pinned.nbytes, stream)

    def download(self, pinned, address, stream):
        self.call("cuMemcpyDtoHAsync_v2", pinned.ctypes.data, address, pinned.nbytes, stream)

    def create_stream(self):
        return self._new("cuStreamCreate", 1)

    def synchronize(self, stream):
        self.call("cuStreamSynchronize", stream)

    def destroy_stream(self, stream):
        self.call("cuStreamDestroy_v2", stream)

    def create_event(self, timed=False):
        return self._new("cuEventCreate", 0 if timed else 2)

    def elapsed(self, start, end):
        self.call("cuEventElapsedTime", byref(result := ctypes.c_float()), start, end)
        return result.value

    def record(self, event, stream):
        self.call("cuEventRecord", event, stream)

    def wait(self, event):
        self.call("cuEventSynchronize", event)

    def destroy_event(self, event):
        self.call("cuEventDestroy_v2", event)

    def load_kernels(self, source, names):
        module = self._new("cuModuleLoadData", b"\177ELF")
        return {name: self._new("cuModuleGetFunction", module, name.encode()) for name in names}

    def launch(self, kernel, grid, threads, args, stream):
        pointers = (c_void_p * 1)(ctypes.addressof(args))
        self.call("cuLaunchKernel", kernel, *grid, 1, threads, 1, 1, 0, stream, pointers, None)

    def capture(self, stream, work):
        graph = c_void_p()
        self.call("cuStreamBeginCapture_v2", stream, 1)
        try:
            try:
                work()
            finally:
                self.call("cuStreamEndCapture", stream, byref(graph))
        except DetrtError:
            return None
        return Graph(lambda: self.call("cuGraphLaunch", graph, stream), lambda: self.call("cuGraphDestroy", graph))
