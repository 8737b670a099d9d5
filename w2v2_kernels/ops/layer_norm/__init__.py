"""Layer norm over channels, with dropout and the residual sum before it or the GELU after it fused."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...packing import is_traced
from .. import backend
from ..dropout import Dropout, dropout_fields
from . import plain

MAX_CHANNELS = 8192
"""The kernel keeps a frame in registers. Wider frames take the plain form."""


class Norm(NamedTuple):
    """The parameters of a norm. A `torch.nn.LayerNorm` or `GroupNorm` has the same attributes."""

    weight: Tensor
    bias: Tensor
    eps: float = 1e-5


def layer_norm(
    x: Tensor,
    norm: Norm,
    residual: Tensor | None = None,
    *,
    dropout: Dropout | None = None,
    gelu: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`norm(x + dropout(residual))` for `[frames, channels]`, then GELU if asked. `dtype` is the result's."""
    return _run(x, norm, residual, dropout, gelu, dtype, keep_sum=False)[1]


def add_layer_norm(
    x: Tensor, norm: Norm, residual: Tensor, *, dropout: Dropout | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`x + dropout(residual)` and its norm, both of which a pre-norm layer needs."""
    return _run(x, norm, residual, dropout, False, dtype, keep_sum=True)


def result_dtypes(x: Tensor, residual: Tensor | None, dtype: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
    """Of the sum and of its norm, which CUDA's autocast runs in float32."""
    total = plain.sum_dtype(x, residual)
    return total, dtype or (torch.float32 if x.is_cuda and backend.autocast_dtype(x) else total)


def _run(
    x: Tensor,
    norm: Norm,
    residual: Tensor | None,
    dropout: Dropout | None,
    gelu: bool,
    dtype: torch.dtype | None,
    keep_sum: bool,
) -> tuple[Any, Tensor]:
    if dropout is not None and residual is None:
        raise ValueError("dropout acts on the residual, and there is none")
    shape, weight, bias = x.shape, norm.weight, norm.bias
    if len(shape) != 2 or (residual is not None and residual.shape != shape):
        raise ValueError(f"x and residual must both be [frames, channels], and x is {tuple(shape)}")
    backend.check_vectors(shape[1], weight=weight, bias=bias)
    if is_traced():
        flat = x, residual, dtype, weight, bias, norm.eps, *dropout_fields(dropout)
        if keep_sum:
            return torch.ops.w2v2_kernels.add_layer_norm(*flat, backend.autocast_dtype(x))
        return None, torch.ops.w2v2_kernels.layer_norm(*flat, gelu, backend.autocast_dtype(x))
    gpu = backend.choose(x, weight, bias, residual)
    if isinstance(gpu, str) or shape[1] > MAX_CHANNELS:
        return plain.layer_norm(x, weight, bias, norm.eps, residual, dropout, gelu, dtype)
    dtype = dtype or result_dtypes(x, residual, None)[1]
    if backend.needs_grad(x, weight, bias, residual):
        from .gradients import LayerNorm

        return LayerNorm.apply(gpu, x, weight, bias, norm.eps, residual, dropout, gelu, dtype)
    from .kernels import layer_norm

    return layer_norm(gpu, x, weight, bias, norm.eps, residual, dropout, gelu, dtype, keep_sum)
