"""out[t] = gelu(weight . x[t * stride :][:taps] + bias): the linear layers' kernel, on a view whose rows overlap."""

from torch import Tensor

from ..backend import Gpu, dot_precision
from ..linear.kernels import product
from .plain import laid, patches


def strided_conv(gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, gelu: bool) -> Tensor:
    """`x` is contiguous, and in the product's dtype."""
    taps = weight.shape[1]
    rows = patches(x, (x.shape[0] - taps) // stride + 1, taps, stride)
    precision = dot_precision(x.dtype, conv=True)
    return product(gpu, rows, [laid(weight, x.dtype).flatten(1)], [bias], gelu=gelu, precision=precision)
