"""GELU and dropout in one pass, for where no product or norm can take them in."""

from torch import Tensor

from .. import backend
from ..dropout import Dropout
from . import plain


def activate(x: Tensor, *, gelu: bool = False, dropout: Dropout | None = None) -> Tensor:
    """GELU of `x`, `[frames, channels]`, if asked, and then `dropout` if there is one."""
    if x.dim() != 2:
        raise ValueError(f"x must be [frames, channels], not {tuple(x.shape)}")
    if not gelu and dropout is None:
        return x
    gpu = backend.choose(x)
    if isinstance(gpu, str):
        return plain.activate(x, gelu, dropout)
    from .gradients import Activate

    return Activate.apply(gpu, x.contiguous(), gelu, dropout)
