"""Strided convolution over channels-last frames.

With channels last, the patch under each output frame is one run of memory. The convolution is then a product whose rows
overlap, and on a GPU it is the linear layers' kernel on a view.
"""

import torch
from torch import Tensor

from ...packing import is_traced
from .. import backend
from ..activation import activate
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
    if is_traced():
        return torch.ops.w2v2_kernels.strided_conv(x, weight, bias, stride, gelu, backend.autocast_dtype(weight))
    gpu, dtype = backend.choose(x, weight, bias), backend.product_dtype(weight)
    if backend.needs_grad(x, weight, bias) and (not isinstance(gpu, str) or _ordinary_cpu_call(x)):
        from .gradients import StridedConv

        return activate(StridedConv.apply(gpu, backend.dense(x, dtype), weight, bias, stride), gelu=gelu)
    if isinstance(gpu, str):
        return plain.strided_conv(x, weight, bias, stride, gelu)
    from . import kernels

    return kernels.strided_conv(gpu, backend.dense(x, dtype), weight, bias, stride, gelu)


def _ordinary_cpu_call(x: Tensor) -> bool:
    return x.is_cpu and not torch._C._are_functorch_transforms_active()
