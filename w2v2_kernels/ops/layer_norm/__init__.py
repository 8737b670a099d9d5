"""Layer norm over channels, with the residual sum before it or the GELU after it fused."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import backend
from . import plain

MAX_CHANNELS = 8192
"""The kernel keeps a frame in registers. Wider frames take the plain form."""


class Norm(NamedTuple):
    """The parameters of a norm. A `torch.nn.LayerNorm` or `GroupNorm` has the same attributes."""

    weight: Tensor
    bias: Tensor
    eps: float = 1e-5


def layer_norm(
    x: Tensor, norm: Norm, residual: Tensor | None = None, *, gelu: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """`norm(x + residual)` for `[frames, channels]`, then GELU if asked. `dtype` is the result's."""
    return _run(x, norm, residual, gelu, dtype, keep_sum=False)[1]


def add_layer_norm(
    x: Tensor, norm: Norm, residual: Tensor, *, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`x + residual` and its norm, both of which a pre-norm layer needs."""
    return _run(x, norm, residual, False, dtype, keep_sum=True)


def _run(
    x: Tensor, norm: Norm, residual: Tensor | None, gelu: bool, dtype: torch.dtype | None, keep_sum: bool
) -> tuple[Tensor, Tensor]:
    if x.dim() != 2 or (residual is not None and residual.shape != x.shape):
        raise ValueError(f"x and residual must both be [frames, channels], and x is {tuple(x.shape)}")
    weight, bias = norm.weight, norm.bias
    backend.check_vectors(x.shape[1], weight=weight, bias=bias)
    gpu = backend.choose(x, weight, bias, residual)
    if isinstance(gpu, str) or x.shape[1] > MAX_CHANNELS:
        return plain.layer_norm(x, weight, bias, norm.eps, residual, gelu, dtype)
    from . import kernels

    sum_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    # CUDA's autocast runs norms in float32.
    dtype = dtype or (torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else sum_dtype)
    x = x.contiguous()
    total = torch.empty_like(x, dtype=sum_dtype) if keep_sum else None
    out = torch.empty_like(x, dtype=dtype)
    kernels.layer_norm(gpu, x, weight, bias, norm.eps, residual, gelu, total, out)
    return x if total is None else total, out
