"""The gate of WavLM's relative position bias."""

import torch
from torch import Tensor

from ...packing import is_traced
from .. import backend
from . import plain


def relative_gate(x: Tensor, weight: Tensor, bias: Tensor, constant: Tensor) -> Tensor:
    """`a * (b * constant - 1) + 2` as `[frames, heads]`, for `RelativeBias`. It is float32, or float64 if `x` is.

    Each head of `x`, `[frames, heads * head_size]`, goes through one linear layer with `weight` `[8, head_size]` and
    `bias`. `a` is the sigmoid of the sum of its first four outputs, and `b` that of the last four. `constant` has one
    value per head, in any shape.
    """
    if weight.dim() != 2 or weight.shape[0] != 8:
        raise ValueError(f"weight must be [8, head_size], not {tuple(weight.shape)}")
    backend.check_vectors(8, bias=bias)
    heads, head = constant.numel(), weight.shape[1]
    if x.dim() != 2 or x.shape[1] != heads * head:
        raise ValueError(f"x must be [frames, {heads} * {head}] to fit constant and weight, not {tuple(x.shape)}")
    if is_traced():
        return torch.ops.w2v2_kernels.relative_gate(x, weight, bias, constant, backend.autocast_dtype(x))
    gpu = backend.choose(x, weight, bias, constant)
    if isinstance(gpu, str):
        return plain.relative_gate(x, weight, bias, constant)
    from . import gradients, kernels

    if backend.needs_grad(x, weight, bias, constant):
        return gradients.RelativeGate.apply(gpu, x, weight, bias, constant)
    return kernels.relative_gate(gpu, x, weight, bias, constant)
