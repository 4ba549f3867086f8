"""The driver interface on NVIDIA's cuda-bindings."""

import ctypes
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from cuda.bindings import driver as cu

from detrt.core.errors import DetrtError
from detrt.cuda import nvrtc
from detrt.cuda.driver import Bytes, Device, Driver, Graph, bytes_at, checked

log = logging.getLogger(__name__)


class BindingsDriver(Driver):
    binding = "cuda-bindings"

    def __init__(self) -> None:
        checked(cu.cuInit, 0)
        device = checked(cu.cuDeviceGet, 0)
        major, minor, integrated = (
            checked(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "INTEGRATED")
        )
        name = checked(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self.device = Device(name, 10 * major + minor, bool(integrated))
        self._handle = device

    @cached_property
    def _context(self) -> Any:
        """Made on first use: it takes hundreds of megabytes, which a build in a child process may need."""
        return checked(cu.cuDevicePrimaryCtxRetain, self._handle)

    def _push(self) -> None:
        checked(cu.cuCtxPushCurrent, self._context)

    def _pop(self) -> None:
        checked(cu.cuCtxPopCurrent)

    def bus_id(self) -> str:
        return str(checked(cu.cuDeviceGetPCIBusId, 32, self._handle).partition(b"\0")[0].decode())

    def free_memory(self) -> int:
        return int(checked(cu.cuMemGetInfo))

    def allocate(self, size: int) -> int:
        return int(checked(cu.cuMemAlloc, size))

    def free(self, address: int) -> None:
        checked(cu.cuMemFree, address)

    def allocate_pinned(self, size: int) -> Bytes:
        return bytes_at(int(checked(cu.cuMemHostAlloc, size, 0)), size)

    def free_pinned(self, pinned: Bytes) -> None:
        checked(cu.cuMemFreeHost, pinned.ctypes.data)

    def register(self, memory: Bytes) -> None:
        checked(cu.cuMemHostRegister, memory.ctypes.data, memory.nbytes, 0)

    def unregister(self, memory: Bytes) -> None:
        checked(cu.cuMemHostUnregister, memory.ctypes.data)

    def upload(self, address: int, pinned: Bytes, stream: int) -> None:
        checked(cu.cuMemcpyHtoDAsync, address, pinned.ctypes.data, pinned.nbytes, stream)

    def download(self, pinned: Bytes, address: int, stream: int) -> None:
        checked(cu.cuMemcpyDtoHAsync, pinned.ctypes.data, address, pinned.nbytes, stream)

    def create_stream(self) -> int:
        return int(checked(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def synchronize(self, stream: int) -> None:
        checked(cu.cuStreamSynchronize, stream)

    def destroy_stream(self, stream: int) -> None:
        checked(cu.cuStreamDestroy, stream)

    def create_event(self, timed: bool = False) -> Any:
        return checked(cu.cuEventCreate, 0 if timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def elapsed(self, start: Any, end: Any) -> float:
        return float(checked(cu.cuEventElapsedTime, start, end))

    def record(self, event: Any, stream: int) -> None:
        checked(cu.cuEventRecord, event, stream)

    def wait(self, event: Any) -> None:
        checked(cu.cuEventSynchronize, event)

    def destroy_event(self, event: Any) -> None:
        checked(cu.cuEventDestroy, event)

    def load_kernels(self, source: str, names: list[str]) -> dict[str, Any]:
        module = checked(cu.cuModuleLoadData, nvrtc.compile_cubin(source, self.device.capability)[0])
        return {name: checked(cu.cuModuleGetFunction, module, name.encode()) for name in names}

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, args: ctypes.Structure, stream: int) -> None:
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(args))
        checked(cu.cuLaunchKernel, kernel, *grid, 1, threads, 1, 1, 0, stream, ctypes.addressof(pointers), 0)

    def capture(self, stream: int, work: Callable[[], None]) -> Graph | None:
        # Thread-local, so that other threads may allocate and wait meanwhile.
        checked(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        graph = None
        try:
            try:
                work()
            finally:
                graph = checked(cu.cuStreamEndCapture, stream)
            ready = checked(cu.cuGraphInstantiate, graph, 0)
        except DetrtError as error:
            log.debug("No CUDA graph: %s", error)
            return None
        finally:
            if graph is not None:
                checked(cu.cuGraphDestroy, graph)
        return Graph(lambda: checked(cu.cuGraphLaunch, ready, stream), lambda: checked(cu.cuGraphExecDestroy, ready))
