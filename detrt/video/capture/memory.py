"""The shared memory in which a capture process hands over its frames.

It has no name in any file system, so nothing is left of it when both processes are gone, however they end.
"""

import ctypes
import math
import mmap
import os
import weakref

import numpy as np

from detrt.core.detections import Image

MAX_BUFFERS = 12  # for one connection: enough for the detector, the web page and a recording's full queue
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def anonymous_file(size: int) -> int | None:
    """The descriptor of `size` bytes to share. None where that is refused, as under a small ulimit -f."""
    if not hasattr(_libc, "memfd_create"):  # not os.memfd_create, which conda's builds of Python leave out
        return None
    descriptor: int = _libc.memfd_create(b"detrt-frame", _CLOSE_ON_EXEC)
    if descriptor < 0:
        return None
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


class FrameBuffer:
    """The memory of one frame, mapped for as long as this object lives.

    Python's own mmap would keep a descriptor open for each frame that a program holds.
    """

    def __init__(self, descriptor: int, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        self.address: int = _libc.mmap(
            None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0
        )
        if self.address == -1:
            raise OSError(ctypes.get_errno(), "There is no memory for another frame")
        weakref.finalize(self, _libc.munmap, self.address, self.size).atexit = False
        self.uses = 0
        self.retired = False  # whether it will never take another frame
        self._loan: weakref.ref[_Loan] | None = None

    @property
    def held(self) -> bool:
        """Whether its last image, or any view of that, still exists."""
        return self._loan is not None and self._loan() is not None

    def lend(self) -> Image:
        """Its pixels as an ordinary array."""
        loan = _Loan(self)
        self._loan = weakref.ref(loan)
        self.uses += 1
        return np.asarray(loan)


class _Loan:
    """The owner of a lent image's pixels, which numpy keeps alive for the image and its views."""

    def __init__(self, buffer: FrameBuffer) -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "shape": buffer.shape,
            "typestr": "|u1",
            "data": (buffer.address, False),
        }


def buffer_of(image: Image) -> FrameBuffer | None:
    """The buffer that `image` is, if it is a live source's whole frame."""
    return image.base.buffer if isinstance(image.base, _Loan) else None


class BufferPool:
    """One connection's buffers, by number. None is offered for a new frame while its last one is held."""

    def __init__(self) -> None:
        self._buffers: dict[int, FrameBuffer] = {}  # the one that was lent longest ago is first
        _pools.add(self)

    def choose(self) -> tuple[int, bool]:
        """The number of the buffer for the next frame, and whether that buffer must be made anew.

        If all are held, the oldest is left to its holder, and goes when the holder lets it go.
        """
        for number, buffer in reversed(self._buffers.items()):
            if not buffer.held:
                return number, buffer.retired
        if len(self._buffers) < MAX_BUFFERS:
            return len(self._buffers), True
        return next(iter(self._buffers)), True

    def replace(self, number: int, buffer: FrameBuffer) -> None:
        if number in self._buffers:
            self._buffers[number].retired = True
        self._buffers[number] = buffer

    def lend(self, number: int) -> Image:
        buffer = self._buffers.pop(number)
        self._buffers[number] = buffer  # now it is the last
        return buffer.lend()

    def retire_held(self) -> None:
        for buffer in list(self._buffers.values()):
            if buffer.held:
                buffer.retired = True

    def close(self) -> None:
        while self._buffers:
            _, buffer = self._buffers.popitem()
            buffer.retired = True


_pools: weakref.WeakSet[BufferPool] = weakref.WeakSet()


def _retire_held_buffers() -> None:
    """A forked child holds every frame that its parent did, and cannot say when it is done with them."""
    for pool in list(_pools):
        pool.retire_held()


os.register_at_fork(before=_retire_held_buffers)
