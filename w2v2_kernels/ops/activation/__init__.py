"""GELU and dropout in one pass, for where no product or norm can take them in."""

import torch
from torch import Tensor

from ...packing import is_traced
from .. import backend
from ..dropout import Dropout, dropout_fields
from . import plain


def activate(x: Tensor, *, gelu: bool = False, dropout: Dropout | None = None) -> Tensor:
    """GELU of `x`, `[frames, channels]`, if asked, and then `dropout` if there is one."""
    if x.dim() != 2:
        raise ValueError(f"x must be [frames, channels], not {tuple(x.shape)}")
    if not gelu and dropout is None:
        return x
    if is_traced():
        return torch.ops.w2v2_kernels.activate(x, gelu, *dropout_fields(dropout), None)
    gpu = backend.choose(x)
    if isinstance(gpu, str):
        return plain.activate(x, gelu, dropout)
    from .gradients import Activate

    return Activate.apply(gpu, x.contiguous(), gelu, dropout)
