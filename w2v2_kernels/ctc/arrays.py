"""Other libraries' arrays as tensors."""

import numpy as np
import torch
from torch import Tensor

Array = Tensor | np.ndarray
_TORCH_FLOATS = (np.float32, np.float16, np.float64)


def as_tensor(logits: Array) -> Tensor:
    if isinstance(logits, Tensor):
        return logits
    # PyTorch takes neither read-only arrays nor negative strides, nor floats such as `longdouble` and JAX's bfloat16.
    array = np.asarray(logits)
    foreign = array.dtype not in _TORCH_FLOATS and "float" in array.dtype.name
    return torch.from_numpy(np.require(array, np.float32 if foreign else None, ["C", "W"]))
