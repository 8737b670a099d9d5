"""From arrays as people pass them to mono float32."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Samples = np.ndarray | Tensor
"""On the host they are NumPy's, since PyTorch would start a team of threads from each of ours."""
_Either = TypeVar("_Either", np.ndarray, Tensor)

_PIECE = 2**20
_MOST_CHANNELS = 2
"""More rows than this are likelier to be a batch of clips."""


def checked(array: object) -> Samples:
    """`array` as `[samples, channels]`, in its own dtype and if possible its own memory."""
    if isinstance(array, list | tuple):
        array = _from_numbers(array)
    if not isinstance(array, np.ndarray | Tensor):
        raise ValueError(f"expected a path, an array or a dictionary with one, not {type(array).__name__}")
    dtype = str(array.dtype).removeprefix("torch.") if isinstance(array, Tensor) else array.dtype.name
    if dtype != "int16" and "float" not in dtype:
        raise ValueError(f"samples must be floating-point or int16, not {dtype}")
    if isinstance(array, Tensor):
        array = array.detach()
        if array.is_cpu:
            array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    if array.ndim == 1:
        return array[:, None]
    if array.ndim == 2:
        for samples in (array, array.T):
            if 1 <= samples.shape[1] <= _MOST_CHANNELS:
                return samples
    raise ValueError(
        f"expected [samples], or one or two channels in either order, not shape {tuple(array.shape)}: "
        "pass list(array) if the rows are clips, or their mean if they are channels"
    )


def is_ready(array: Samples) -> bool:
    """Whether `pieces` has no work to do on the host."""
    return isinstance(array, Tensor) or (array.dtype == np.float32 and array.shape[1] == 1)


def pieces(array: Samples) -> Iterator[Samples]:
    """A `checked` array in mono float32, with no copy if it is that already."""
    if isinstance(array, Tensor):
        yield mono(array.float() if array.is_floating_point() else array / 2**15)
    elif is_ready(array):
        yield mono(array)
    else:
        yield from converted(array)


def converted(array: np.ndarray) -> Iterator[np.ndarray]:
    """A piece at a time, since it may be hours long."""
    for start in range(0, len(array), _PIECE):
        piece = array[start : start + _PIECE]
        yield mono(piece * np.float32(2**-15) if piece.dtype.kind == "i" else piece.astype(np.float32))


def mono(samples: _Either) -> _Either:
    """The mean of `[samples, channels]`. NumPy's own is slow over so short an axis."""
    first, *others = samples.T
    return sum(others, first) / samples.shape[1] if others else first


def _from_numbers(numbers: list | tuple) -> np.ndarray:
    """Python's integers have no width, and are taken as 16-bit samples if they could be."""
    array = np.asarray(numbers)
    if array.dtype.kind == "i" and np.array_equal(narrow := array.astype(np.int16), array):
        return narrow
    return array
