"""Other libraries' arrays as tensors, on the same memory unless PyTorch cannot describe it. Nothing writes to them."""

from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..packing import Layout, Lengths
from . import _native


class Array(Protocol):
    """A tensor, or an array of NumPy, JAX, CuPy or any other library that speaks DLPack."""

    def __dlpack__(self) -> Any: ...


_TORCH_FLOATS = (np.float32, np.float16, np.float64)
_DLPACK_CPU = (1, 0)


def is_array(value: object) -> bool:
    """An array of objects is a sequence of them."""
    return value.dtype != object if isinstance(value, np.ndarray) else hasattr(value, "__dlpack__")


def as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if is_array(array) and not isinstance(array, np.ndarray):
        try:
            return _from_dlpack(array)
        except BufferError:
            # DLPack's word for an array that it cannot describe, such as JAX's on a TPU or across several devices.
            if not hasattr(array, "__array__"):
                raise
    return _from_numpy(np.asarray(array))


def as_lengths(lengths: Any) -> Lengths | Layout | None:
    return as_tensor(lengths) if is_array(lengths) and not isinstance(lengths, np.ndarray) else lengths


def _from_dlpack(array: Any) -> Tensor:
    """PyTorch settles the version and the stream with `array`, and gets its capsule with no negative strides."""
    turned: list[int] = []

    def export(**terms: Any) -> Any:
        capsule = array.__dlpack__(**terms)
        turned[:] = _native.turn_forwards(capsule)
        return capsule

    device = getattr(array, "__dlpack_device__", lambda: _DLPACK_CPU)
    tensor = torch.from_dlpack(SimpleNamespace(__dlpack__=export, __dlpack_device__=device))
    return tensor.flip(turned) if turned else tensor


def _from_numpy(array: np.ndarray) -> Tensor:
    """NumPy's own DLPack refuses much that it holds: JAX's bfloat16, odd strides and, before 2.1, read-only arrays."""
    if array.dtype.name == "bfloat16":
        return _from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype not in _TORCH_FLOATS and "float" in array.dtype.name:
        array = array.astype(np.float32)
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if not array.flags.writeable:
        # PyTorch warns of read-only memory, such as a mapped file's, so it is not told.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)
