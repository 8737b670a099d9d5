"""The gradients of a strided convolution, as cuBLAS products on views.

Up to `stride` neighbouring taps see rows of x that do not overlap, and so make an ordinary matrix, `seen`. For each such
run of taps, d_weight[:, run] = d_out' seen, and the same view of d_x gains d_out weight[:, run].
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import backend
from ..casting import weight_gradient
from . import kernels
from .plain import as_image, laid


class StridedConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gpu: backend.Gpu, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        _, for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        ctx.settings = (
            stride,
            len(x),
            weight.shape[1],
            weight.dtype,
            bias.dtype if bias is not None and for_bias else None,
        )
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return kernels.strided_conv(gpu, x, weight, bias, stride, gelu=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        stride, frames, taps, weight_dtype, bias_dtype = ctx.settings
        x, weight = ctx.saved_tensors
        d_out = d_out.contiguous()
        # cuBLAS has its own TF32 switch. Where that differs from the convolutions', cuDNN gives the precision asked for.
        cudnn = backend.dot_precision(d_out.dtype, conv=True) != backend.dot_precision(d_out.dtype, conv=False)
        d_x = d_weight = None
        if weight is not None:
            d_x = _input_gradient(d_out, laid(weight, d_out.dtype), frames, stride, cudnn)
        if x is not None:
            d_weight = _weight_gradient(d_out, x, taps, stride, weight_dtype, cudnn)
        return None, d_x, d_weight, bias_dtype and d_out.sum(0, dtype=bias_dtype), None


def _input_gradient(d_out: Tensor, weight: Tensor, frames: int, stride: int, cudnn: bool) -> Tensor:
    _, taps, channels = weight.shape
    d_x = d_out.new_empty(frames, channels)
    if cudnn:
        return _convolution_backward(d_out, d_x, weight, stride, 0)[0]
    # The first run overwrites the frames that it sees.
    d_x[len(d_out) * stride if taps >= stride else 0 :].zero_()
    for tap in range(0, taps, stride):
        seen = kernels.patches(d_x[tap:], len(d_out), min(stride, taps - tap), stride)
        seen.addmm_(d_out, weight[:, tap : tap + stride].flatten(1), beta=1 if tap else 0)
    return d_x


def _weight_gradient(d_out: Tensor, x: Tensor, taps: int, stride: int, dtype: torch.dtype, cudnn: bool) -> Tensor:
    shape = d_out.shape[1], taps, x.shape[1]
    if cudnn:
        return _convolution_backward(d_out, x, x.new_empty(shape), stride, 1)
    runs = [
        weight_gradient(d_out, kernels.patches(x[tap:], len(d_out), min(stride, taps - tap), stride), dtype)
        for tap in range(0, taps, stride)
    ]
    return (runs[0] if len(runs) == 1 else torch.cat(runs, 1)).view(shape)


def _convolution_backward(d_out: Tensor, x: Tensor, weight: Tensor, stride: int, operand: int) -> Tensor:
    """The gradient of x (operand 0) or of the weight (1). That operand only lends its shape and its memory format."""
    gradients = torch.ops.aten.convolution_backward(
        as_image(d_out[None]), as_image(x[None]), as_image(weight), None, (1, stride), (0, 0), (1, 1), False, (0, 0), 1,
        (operand == 0, operand == 1, False),
    )  # fmt: skip
    return gradients[operand][:, :, 0].mT
