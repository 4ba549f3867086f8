"""The driver interface on pycuda, which has no graphs and compiles with nvcc."""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pycuda.compiler
import pycuda.driver as cu

from detrt.cuda.driver import Bytes, CudaError, Device, Driver

_STREAM_NON_BLOCKING = 1


def _call(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return function(*args, **options)
    except (cu.Error, cu.CompileError) as error:
        raise CudaError(str(error)) from error


class PycudaDriver(Driver):
    binding = "pycuda"

    def __init__(self) -> None:
        _call(cu.init)
        device = _call(cu.Device, 0)
        major, minor = device.compute_capability()
        integrated = bool(device.get_attribute(cu.device_attribute.INTEGRATED))
        self.device = Device(device.name(), 10 * major + minor, integrated)
        self._handle = device
        # pycuda frees what is no longer referenced.
        self._allocations: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}
        # pycuda launches only on streams of its own, and a plugin must use TensorRT's.
        # So kernels are loaded and launched through the library that pycuda has opened.
        self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    @cached_property
    def _context(self) -> Any:
        """Made on first use, as with cuda-bindings."""
        return _call(self._handle.retain_primary_context)

    def _raw(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise CudaError(f"{name} failed with CUDA error {status}")

    def _push(self) -> None:
        _call(self._context.push)

    def _pop(self) -> None:
        _call(cu.Context.pop)

    def bus_id(self) -> str:
        return str(_call(self._handle.pci_bus_id))

    def free_memory(self) -> int:
        return int(_call(cu.mem_get_info)[0])

    def allocate(self, size: int) -> int:
        allocation = _call(cu.mem_alloc, size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        _call(self._allocations.pop(address).free)

    def allocate_pinned(self, size: int) -> Bytes:
        return _call(cu.pagelocked_empty, size, np.uint8)

    def free_pinned(self, pinned: Any) -> None:
        _call(pinned.base.free)

    def register(self, memory: Bytes) -> None:
        self._raw("cuMemHostRegister_v2", ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes), 0)

    def unregister(self, memory: Bytes) -> None:
        self._raw("cuMemHostUnregister", ctypes.c_void_p(memory.ctypes.data))

    def upload(self, address: int, pinned: Bytes, stream: int) -> None:
        _call(cu.memcpy_htod_async, address, pinned, self._streams[stream])

    def download(self, pinned: Bytes, address: int, stream: int) -> None:
        _call(cu.memcpy_dtoh_async, pinned, address, self._streams[stream])

    def create_stream(self) -> int:
        stream = _call(cu.Stream, _STREAM_NON_BLOCKING)
        self._streams[stream.handle] = stream
        return int(stream.handle)

    def synchronize(self, stream: int) -> None:
        _call(self._streams[stream].synchronize)

    def destroy_stream(self, stream: int) -> None:
        del self._streams[stream]

    def create_event(self, timed: bool = False) -> Any:
        return [_call(cu.Event, 0 if timed else cu.event_flags.DISABLE_TIMING)]  # boxed, so that it can be let go

    def elapsed(self, start: Any, end: Any) -> float:
        return float(_call(end[0].time_since, start[0]))

    def record(self, event: Any, stream: int) -> None:
        _call(event[0].record, self._streams[stream])

    def wait(self, event: Any) -> None:
        _call(event[0].synchronize)

    def destroy_event(self, event: Any) -> None:
        event.clear()

    def load_kernels(self, source: str, names: list[str]) -> dict[str, Any]:
        nvcc = shutil.which("nvcc", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"]))
        if nvcc is None:
            raise CudaError("pycuda compiles with nvcc. Put the CUDA toolkit's bin folder on the PATH.")
        arch = f"sm_{self.device.capability}"
        cubin = _call(pycuda.compiler.compile, source, nvcc, ["-std=c++17"], no_extern_c=True, arch=arch)
        module = ctypes.c_void_p()
        self._raw("cuModuleLoadData", ctypes.byref(module), cubin)
        kernels = {name: ctypes.c_void_p() for name in names}
        for name, kernel in kernels.items():
            self._raw("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
        return kernels

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, args: ctypes.Structure, stream: int) -> None:
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(args))
        self._raw("cuLaunchKernel", kernel, *grid, 1, threads, 1, 1, 0, ctypes.c_void_p(stream), pointers, None)
