"""The little that detrt needs of the CUDA driver. Addresses and streams are plain integers."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from detrt.core.errors import DetrtError

Bytes = NDArray[np.uint8]


class CudaError(DetrtError):
    """A driver call failed."""


@dataclass(frozen=True)
class Device:
    name: str
    capability: int  # 87 for sm_87
    integrated: bool  # shares the host's memory, as on a Jetson


def checked(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    """Calls a function of cuda-bindings, which all return a status first."""
    status, *values = function(*args)
    if status:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None


def bytes_at(address: int, size: int) -> Bytes:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Driver(ABC):
    """Works in the first GPU's primary context, which TensorRT uses too. Calls go inside `current()`."""

    binding: ClassVar[str]  # the package that it goes through
    device: Device

    def current(self) -> AbstractContextManager[None]:
        """Lends the context to this thread."""
        return self  # a generator would add microseconds to every frame

    def __enter__(self) -> None:
        self._push()

    def __exit__(self, *exception: object) -> None:
        self._pop()

    @abstractmethod
    def _push(self) -> None: ...

    @abstractmethod
    def _pop(self) -> None: ...

    @abstractmethod
    def bus_id(self) -> str:
        """The PCI address, by which NVML finds the same GPU."""

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> Bytes: ...

    @abstractmethod
    def free_pinned(self, pinned: Bytes) -> None: ...

    @abstractmethod
    def register(self, memory: Bytes) -> None:
        """Pins `memory` where it lies. Raises CudaError where the platform refuses, or if it is pinned already."""

    @abstractmethod
    def unregister(self, memory: Bytes) -> None: ...

    @abstractmethod
    def upload(self, address: int, pinned: Bytes, stream: int) -> None: ...

    @abstractmethod
    def download(self, pinned: Bytes, address: int, stream: int) -> None: ...

    @abstractmethod
    def create_stream(self) -> int: ...

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def create_event(self, timed: bool = False) -> Any: ...

    @abstractmethod
    def elapsed(self, start: Any, end: Any) -> float:
        """Milliseconds between two timed events that have happened."""

    @abstractmethod
    def record(self, event: Any, stream: int) -> None: ...

    @abstractmethod
    def wait(self, event: Any) -> None: ...

    @abstractmethod
    def destroy_event(self, event: Any) -> None: ...

    @abstractmethod
    def load_kernels(self, source: str, names: list[str]) -> dict[str, Any]:
        """Compiles CUDA C for this device, and loads it for the life of the process."""

    @abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, args: ctypes.Structure, stream: int) -> None:
        """Every kernel takes one structure. `stream` may be TensorRT's."""

    def capture(self, stream: int, work: Callable[[], None]) -> "Graph | None":
        """Records what `work` enqueues without running it. None if this binding or this work cannot be."""
        return None


@dataclass(frozen=True)
class Graph:
    launch: Callable[[], object]
    destroy: Callable[[], object]
