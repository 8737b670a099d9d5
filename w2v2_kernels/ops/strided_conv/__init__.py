"""Strided convolution over channels-last frames.

With channels last, the patch under each output frame is one run of memory. The convolution is then a product whose rows
overlap, and on a GPU it is the linear layers' kernel on a view.
"""

from torch import Tensor

from .. import backend
from . import plain


def strided_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, *, gelu: bool = False) -> Tensor:
    """Convolve `x`, `[frames, in]`, without padding, and apply GELU if asked.

    `weight` is `[out, taps, in]`: a `Conv1d` weight with its last two axes swapped.
    """
    if x.dim() != 2 or weight.dim() != 3 or x.shape[1] != weight.shape[2] or x.shape[0] < weight.shape[1] or stride < 1:
        raise ValueError(
            f"expected x [frames >= taps, in], weight [out, taps, in] and a positive stride, "
            f"not {tuple(x.shape)}, {tuple(weight.shape)} and {stride}"
        )
    backend.check_vectors(weight.shape[0], bias=bias)
    gpu = backend.choose(x, weight, bias)
    if isinstance(gpu, str):
        return plain.strided_conv(x, weight, bias, stride, gelu)
    from ..linear import kernels

    dtype = backend.product_dtype(weight)
    _, taps, channels = weight.shape
    patches = backend.dense(x, dtype).as_strided(
        ((x.shape[0] - taps) // stride + 1, taps * channels), (stride * channels, 1)
    )
    weight = backend.dense(weight, dtype).flatten(1)
    precision = backend.dot_precision(dtype, conv=True)
    return kernels.product(gpu, patches, [weight], [bias], gelu=gelu, precision=precision)[0]
