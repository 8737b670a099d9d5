"""Linear layers with fused bias and GELU, and several of them as one product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backend
from . import plain


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False) -> Tensor:
    """`x @ weight.T + bias`, then GELU if asked, for `x` of shape `[frames, channels]`."""
    _check(x, weight, bias)
    gpu = backend.choose(x, weight, bias)
    dtype = backend.product_dtype(weight)
    # With nothing to fuse cuBLAS is faster, except in exact float32, which it does not run on the tensor cores.
    if isinstance(gpu, str) or not (gelu or backend.dot_precision(dtype, conv=False) == "tf32x3"):
        return plain.linear(x, weight, bias, gelu)
    return _product(gpu, dtype, x, [weight], [bias], gelu)[0]


def qkv_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """The query, key and value projections of `x`, in one product that reads the three weights where they are."""
    if len(weights) != 3 or len(biases) != 3:
        raise ValueError(f"expected 3 weights and 3 biases, not {len(weights)} and {len(biases)}")
    for weight, bias in zip(weights, biases, strict=True):
        _check(x, weight, bias)
    gpu = backend.choose(x, *weights, *biases)
    alike = weights[0].shape == weights[1].shape == weights[2].shape
    if isinstance(gpu, str) or not (alike and type(biases[0]) is type(biases[1]) is type(biases[2])):
        return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return _product(gpu, backend.product_dtype(weights[0]), x, weights, biases, gelu=False).unbind()


def _product(
    gpu: backend.Gpu,
    dtype: torch.dtype,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gelu: bool,
) -> Tensor:
    from . import kernels

    weights = [backend.dense(weight, dtype) for weight in weights]
    precision = backend.dot_precision(dtype, conv=False)
    return kernels.product(gpu, backend.dense(x, dtype), weights, biases, gelu=gelu, precision=precision)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if x.dim() != 2 or weight.dim() != 2 or x.shape[1] != weight.shape[1]:
        raise ValueError(f"expected x [frames, in] and weight [out, in], not {tuple(x.shape)}, {tuple(weight.shape)}")
    backend.check_vectors(weight.shape[0], bias=bias)
