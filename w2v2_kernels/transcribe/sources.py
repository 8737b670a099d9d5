"""From what a user passes, a path or an array, to samples."""

import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Source = str | os.PathLike[str] | np.ndarray | Tensor

MAX_SECONDS = 3600
"""A clip runs whole, and attention's work grows with the square of its length."""


class AudioError(ValueError):
    """One input cannot be transcribed. The message starts with its path or its index."""


class Clip(NamedTuple):
    """`samples` is flat and float32, and `name` is for error messages."""

    name: str
    samples: Tensor


def load(source: Source, index: int, rate: int) -> Clip | AudioError:
    """The error is returned, not raised, so that it keeps its place among the clips."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"clip {index}"
    try:
        return Clip(
            name, read_file(source, rate) if isinstance(source, str | os.PathLike) else _read_array(source, rate)
        )
    except (OSError, ValueError) as error:
        return AudioError(f"{name}: {getattr(error, 'strerror', None) or error}")


def read_file(path: str | os.PathLike[str], rate: int) -> Tensor:
    """A local file's audio, in mono at `rate`."""
    from .files import decode  # Arrays need no PyAV.

    pieces, length = [np.empty(0, np.float32)], 0
    for piece in decode(path, rate):
        pieces.append(piece)
        length += len(piece)
        _check_length(length, rate)
    return torch.from_numpy(np.concatenate(pieces))


def _read_array(array: object, rate: int) -> Tensor:
    if not isinstance(array, np.ndarray | Tensor):
        raise ValueError(f"expected a path, a NumPy array or a tensor, not {type(array).__name__}")
    if array.ndim != 1:
        raise ValueError(f"expected mono audio of shape [samples], not {tuple(array.shape)}")
    _check_length(len(array), rate)
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype != "int16" and "float" not in dtype:
        raise ValueError(f"samples must be floating-point or int16, not {dtype}")
    if isinstance(array, np.ndarray):
        # PyTorch takes neither read-only arrays nor negative strides.
        array = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
    samples = array.detach().float()
    return samples / 2**15 if dtype == "int16" else samples


def _check_length(samples: int, rate: int) -> None:
    if samples > MAX_SECONDS * rate:
        raise ValueError(f"longer than the limit of {MAX_SECONDS} seconds for one clip; split it")
