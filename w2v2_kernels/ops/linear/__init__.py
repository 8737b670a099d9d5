"""Linear layers with fused bias and GELU, several of them as one product, and the feed-forward block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...packing import is_traced
from .. import backend
from ..activation import activate
from ..dropout import Dropout
from . import plain

CPU_ROWS = 1024
"""Frames per pass through the feed-forward block on a CPU, where a larger buffer is paged in anew on every call."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False) -> Tensor:
    """`x @ weight.T + bias`, then GELU if asked, for `x` of shape `[frames, channels]`."""
    _check(x.shape, weight, bias)
    # In training the products are cuBLAS's anyway, and a compiler can then fuse what is around them.
    if is_traced() and not backend.needs_grad(x, weight, bias):
        return torch.ops.w2v2_kernels.linear(x, weight, bias, gelu, backend.autocast_dtype(weight))
    gpu = backend.choose(x, weight, bias)
    if isinstance(gpu, str):
        return plain.linear(x, weight, bias, gelu)
    return _product(gpu, x, [weight], [bias], gelu)[0]


def qkv_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """The query, key and value projections of `x`, in one product that reads the three weights where they are."""
    if len(weights) != 3 or len(biases) != 3:
        raise ValueError(f"expected 3 weights and 3 biases, not {len(weights)} and {len(biases)}")
    for weight, bias in zip(weights, biases, strict=True):
        _check(x.shape, weight, bias)
    gpu = backend.choose(x, *weights, *biases)
    alike = weights[0].shape == weights[1].shape == weights[2].shape
    alike = alike and type(biases[0]) is type(biases[1]) is type(biases[2])
    if alike and is_traced() and x.is_cuda:
        return linear(x, torch.cat(list(weights)), None if biases[0] is None else torch.cat(list(biases))).chunk(3, 1)  # type: ignore[arg-type]
    if isinstance(gpu, str) or not alike:
        return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return _product(gpu, x, weights, biases, gelu=False)


def feed_forward(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], *, dropout: Dropout | None = None
) -> Tensor:
    """Two linear layers, with GELU and `dropout` between them."""
    (first, second), (first_bias, second_bias) = weights, biases
    parameters = first, first_bias, second, second_bias
    if backend.needs_grad(x, *parameters):
        gpu = backend.choose(x, *parameters)
        if not (isinstance(gpu, str) or first_bias is None or second_bias is None):
            from .gradients import FeedForward

            _check(x.shape, first, first_bias)
            _check((len(x), len(first)), second, second_bias)
            return FeedForward.apply(gpu, backend.product_dtype(first), dropout, x, *parameters)
    elif x.is_cpu and not is_traced() and x.shape[0] > 2 * CPU_ROWS and dropout is None:
        return torch.cat([feed_forward(rows, weights, biases) for rows in x.split(CPU_ROWS)])
    return linear(activate(linear(x, first, first_bias, gelu=True), dropout=dropout), second, second_bias)


def _product(
    gpu: backend.Gpu, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], gelu: bool
) -> Sequence[Tensor]:
    from . import kernels

    dtype = backend.product_dtype(weights[0])
    if backend.needs_grad(x, *weights, *biases):
        from .gradients import Linear

        outs = Linear.apply(gpu, dtype, len(weights), x, *weights, *(() if biases[0] is None else biases))
        return [activate(outs[0], gelu=True)] if gelu else outs
    if len(weights) == 1 and not (gelu or kernels.beats_cublas(dtype)):
        return [plain.linear(x, weights[0], biases[0], False)]
    weights = [backend.dense(weight, dtype) for weight in weights]
    precision = backend.dot_precision(dtype, conv=False)
    return kernels.product(gpu, backend.dense(x, dtype), weights, biases, gelu=gelu, precision=precision).unbind()


def _check(shape: tuple[int, ...], weight: Tensor, bias: Tensor | None) -> None:
    if len(shape) != 2 or weight.dim() != 2 or shape[1] != weight.shape[1]:
        raise ValueError(f"expected x [frames, in] and weight [out, in], not {tuple(shape)}, {tuple(weight.shape)}")
    backend.check_vectors(weight.shape[0], bias=bias)
