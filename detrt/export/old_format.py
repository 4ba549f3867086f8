"""Reads what `torch.save` wrote before PyTorch 1.6. PyTorch itself now reads that only by running the file's code.

The file is five pickles: a magic number, a version, the system's description, the content, and the keys of its
storages. Each storage follows in that order, as a count of elements and their bytes.
"""

import os
import pickle
from collections.abc import Callable
from typing import Any, BinaryIO

import torch

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_BYTES_IN_COUNT = 8
_STORAGE_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class _OldUnpickler(pickle.Unpickler):
    """Imports nothing. Each name in the file becomes a data type, a maker of tensors or a stand-in."""

    def __init__(self, file: BinaryIO, stand_in: Callable[[str], type]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, torch.Tensor] = {}
        self._stand_in = stand_in
        self._bytes_left = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("torch.cuda.", "torch.")
        if full_name in _STORAGE_TYPES:
            return _STORAGE_TYPES[full_name]
        if full_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: torch.as_strided(storage, shape, strides, offset)
        if full_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        return self._stand_in(full_name)

    def persistent_load(self, saved: Any) -> torch.Tensor:
        """A storage, as a flat tensor that is filled later."""
        if saved[0] != "storage":
            raise pickle.UnpicklingError("The file holds a pickled model.")
        _, dtype, key, _, count, view = saved
        if key not in self.storages:
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0:
                raise EOFError("The storages are larger than the file.")
            self.storages[key] = torch.zeros(count, dtype=dtype)
        if view is not None:
            raise pickle.UnpicklingError("The file holds a view of a storage.")
        return self.storages[key]


def _fill(storage: torch.Tensor, file: BinaryIO) -> None:
    count = int.from_bytes(file.read(_BYTES_IN_COUNT), "little")
    data = bytearray(file.read(storage.nbytes))
    if (count, len(data)) != (storage.numel(), storage.nbytes):
        raise EOFError("A storage is cut short.")
    if data:
        storage.copy_(torch.frombuffer(data, dtype=storage.dtype))


def load_old_format(file: BinaryIO, stand_in: Callable[[str], type]) -> Any:
    """`stand_in` gives a harmless class for each name that is no part of a tensor."""
    magic_number, _, _ = (_OldUnpickler(file, stand_in).load() for _ in range(3))
    if magic_number != _MAGIC_NUMBER:
        raise ValueError("The file is not from torch.save.")
    unpickler = _OldUnpickler(file, stand_in)
    try:
        content = unpickler.load()
    except (AttributeError, TypeError) as error:
        raise pickle.UnpicklingError("A stand-in cannot take an object's place.") from error
    keys = _OldUnpickler(file, stand_in).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise ValueError("The file lists other storages than it uses.")
    for key in keys:
        _fill(unpickler.storages[key], file)
    return content
