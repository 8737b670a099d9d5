"""Linear layers and the feed-forward block as one autograd node each.

The products are cuBLAS's. What these nodes save is memory and launches: they keep the parameters and not their casts,
keep one copy of the input for all three projections, and keep a feed-forward block's activations only before GELU.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.kernels import activate
from ..backend import Gpu, beats_cublas, dense, dot_precision, first_order
from ..casting import stacked, weight_gradient
from ..dropout import Dropout
from . import kernels

Gradients = tuple[Tensor | None, ...]


class Linear(torch.autograd.Function):
    """One or more linear layers of one shape on the same input. `parameters` are the weights, then any biases."""

    @staticmethod
    def forward(ctx: Any, gpu: Gpu, dtype: torch.dtype, parts: int, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        weights, biases = parameters[:parts], parameters[parts:]
        x = dense(x, dtype)
        ctx.gpu, ctx.bias_dtype = gpu, biases and biases[0].dtype
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4 : 4 + parts]) else None, *weights)
        return _split(_multiply(gpu, x, *stacked(dtype, *filter(None, (weights, biases)))), parts, 1)

    @staticmethod
    @first_order
    def backward(ctx: Any, *d_outs: Tensor) -> Gradients:
        x, *weights = ctx.saved_tensors
        parts, d_out, (needs_x, *needs) = len(weights), _side_by_side(d_outs), ctx.needs_input_grad[3:]
        d_x = _multiply(ctx.gpu, d_out, stacked(d_out.dtype, weights)[0].T) if needs_x else None
        d_parameters: list[Tensor | None] = [None] * len(needs)
        if x is not None:
            d_parameters[:parts] = _split(weight_gradient(d_out, x, weights[0].dtype), parts)
        if any(needs[parts:]):
            d_parameters[parts:] = _split(d_out.sum(0, dtype=ctx.bias_dtype), parts)
        return None, None, None, d_x, *d_parameters


class FeedForward(torch.autograd.Function):
    """`parameters` are the first layer's weight and bias, then the second's."""

    @staticmethod
    def forward(
        ctx: Any, gpu: Gpu, dtype: torch.dtype, dropout: Dropout | None, unread: bool, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        x = dense(x, dtype)
        rounded = stacked(dtype, *zip(parameters[: 2 if unread else 4]))
        before = _multiply(gpu, x, *rounded[:2])
        ctx.gpu, ctx.dropout = gpu, dropout
        ctx.save_for_backward(x if ctx.needs_input_grad[5] else None, before, *parameters)
        if unread:
            return x.new_empty(x.shape[0], parameters[2].shape[0])
        hidden = torch.empty_like(before)
        activate(gpu, before, True, dropout, out=hidden)
        return _multiply(gpu, hidden, *rounded[2:])

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        x, before, first, first_bias, second, second_bias = ctx.saved_tensors
        needs_x, needs_first, needs_first_bias, needs_second, needs_second_bias = ctx.needs_input_grad[4:]
        gpu, d_out = ctx.gpu, d_out.contiguous()
        rounded = stacked(d_out.dtype, [first], [second])
        d_before = _multiply(gpu, d_out, rounded[1].T)
        hidden = torch.empty_like(before) if needs_second else None
        activate(gpu, before, True, ctx.dropout, out=hidden, d_out=d_before, d_x=d_before)
        return (
            *(None, None, None, None),
            _multiply(gpu, d_before, rounded[0].T) if needs_x else None,
            weight_gradient(d_before, x, first.dtype) if needs_first else None,
            d_before.sum(0, dtype=first_bias.dtype) if needs_first_bias else None,
            None if hidden is None else weight_gradient(d_out, hidden, second.dtype),
            d_out.sum(0, dtype=second_bias.dtype) if needs_second_bias else None,
        )


def _multiply(gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if beats_cublas(x.dtype):
        precision = dot_precision(x.dtype, conv=False)
        return kernels.product(gpu, x, [weight.contiguous()], [bias], gelu=False, precision=precision)
    return F.linear(x, weight, bias)


def _split(joined: Tensor, parts: int, axis: int = 0) -> Sequence[Tensor]:
    return joined.chunk(parts, axis) if parts > 1 else (joined,)


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat(parts, 1)`, with no copy if they already lie so, as attention's gradients do."""
    first, count = parts[0], len(parts)
    if count == 1:
        return first.contiguous()
    frames, width = first.shape
    start, step, strides = first.data_ptr(), width * first.element_size(), (count * width, 1)
    if first._base is not None and all(
        part._base is first._base and part.data_ptr() == start + index * step and part.stride() == strides
        for index, part in enumerate(parts)
    ):
        return first.as_strided((frames, count * width), strides)
    return torch.cat(list(parts), 1)
