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
    training = backend.needs_grad(x, weight, bias)
    # In training the products are cuBLAS's anyway, and a compiler can then fuse what is around them.
    if not training and is_traced():
        return torch.ops.w2v2_kernels.linear(x, weight, bias, gelu, backend.autocast_dtype(weight))
    ours = training or gelu or backend.beats_cublas(backend.product_dtype(weight))
    if not ours or isinstance(gpu := backend.choose(x, weight, bias), str):
        return plain.linear(x, weight, bias, gelu)
    if training:
        return activate(_node(gpu, x, [weight], [bias])[0], gelu=gelu)
    return _product(gpu, x, [weight], [bias], gelu)


def qkv_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """The query, key and value projections of `x`, in one product that reads the three weights where they are."""
    if len(weights) != 3 or len(biases) != 3:
        raise ValueError(f"expected 3 weights and 3 biases, not {len(weights)} and {len(biases)}")
    forms = [(weight.shape, None if bias is None else bias.shape) for weight, bias in zip(weights, biases, strict=True)]
    if forms[0] == forms[1] == forms[2]:
        _check(x.shape, weights[0], biases[0])
        if not isinstance(gpu := backend.choose(x, *weights, *biases), str) and not is_traced():
            if backend.needs_grad(x, *weights, *biases):
                return _node(gpu, x, weights, biases)
            return _product(gpu, x, weights, biases, gelu=False).unbind()
        if is_traced() and x.is_cuda:
            joined = None if biases[0] is None else torch.cat(list(biases))  # type: ignore[arg-type]
            return linear(x, torch.cat(list(weights)), joined).chunk(3, 1)
    return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def feed_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    dropout: Dropout | None = None,
    unread: bool = False,
) -> Tensor:
    """Two linear layers, with GELU and `dropout` between them.

    A checkpoint's second run only wants what the backward pass saves. With `unread` the result may hold anything, which
    spares it the second product.
    """
    (first, second), (first_bias, second_bias) = weights, biases
    parameters = first, first_bias, second, second_bias
    if backend.needs_grad(x, *parameters):
        gpu = backend.choose(x, *parameters)
        if not (isinstance(gpu, str) or first_bias is None or second_bias is None):
            from .gradients import FeedForward

            _check(x.shape, first, first_bias)
            _check((x.shape[0], first.shape[0]), second, second_bias)
            return FeedForward.apply(gpu, backend.product_dtype(first), dropout, unread, x, *parameters)
    elif x.is_cpu and not is_traced() and x.shape[0] > 2 * CPU_ROWS and dropout is None:
        return torch.cat([feed_forward(rows, weights, biases) for rows in x.split(CPU_ROWS)])
    return linear(activate(linear(x, first, first_bias, gelu=True), dropout=dropout), second, second_bias)


def _product(
    gpu: backend.Gpu, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], gelu: bool
) -> Tensor:
    from .kernels import product

    dtype = backend.product_dtype(weights[0])
    weights = [backend.dense(weight, dtype) for weight in weights]
    precision = backend.dot_precision(dtype, conv=False)
    return product(gpu, backend.dense(x, dtype), weights, biases, gelu=gelu, precision=precision)


def _node(gpu: backend.Gpu, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    from .gradients import Linear

    dtype = backend.product_dtype(weights[0])
    return Linear.apply(gpu, dtype, len(weights), x, *weights, *(() if biases[0] is None else biases))


def _check(shape: tuple[int, ...], weight: Tensor, bias: Tensor | None) -> None:
    size = weight.shape
    if len(shape) != 2 or len(size) != 2 or shape[1] != size[1]:
        raise ValueError(f"expected x [frames, in] and weight [out, in], not {tuple(shape)}, {tuple(size)}")
    backend.check_vectors(size[0], bias=bias)
