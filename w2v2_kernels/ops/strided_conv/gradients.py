"""The gradients of a strided convolution, as plain products on views.

A run of up to `stride` neighbouring taps sees rows of x that do not overlap, and so make an ordinary matrix, `seen`.
Then d_weight[:, run] = d_out' seen, and the same view of d_x gains d_out weight[:, run].

CPUs use this node too, because oneDNN's weight gradient for one long channels-last row is five times slower than those
products. The backward pass is all PyTorch's, so there it can be differentiated again.
"""

from typing import Any

import torch
from torch import Tensor

from .. import backend
from ..casting import weight_gradient
from . import plain
from .plain import as_image, laid, patches


class StridedConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gpu: backend.Gpu | str, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int
    ) -> Tensor:
        _, for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        bias_dtype = bias.dtype if bias is not None and for_bias else None
        ctx.settings = gpu, stride, len(x), weight.shape[1], weight.dtype, bias_dtype
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        # Detached, since autograd refuses an in-place activation on a view that was made here.
        if isinstance(gpu, str):
            return plain.strided_conv(x, weight, bias, stride, gelu=False).detach()
        from . import kernels

        return kernels.strided_conv(gpu, x, weight, bias, stride, gelu=False).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gpu, stride, frames, taps, weight_dtype, bias_dtype = ctx.settings
        x, weight = ctx.saved_tensors
        d_out, cpu = d_out.contiguous(), isinstance(gpu, str)
        # cuBLAS has its own TF32 switch. Where that is not as the convolutions' is, only cuDNN has the right precision.
        differ = backend.dot_precision(d_out.dtype, conv=True) != backend.dot_precision(d_out.dtype, conv=False)
        d_x = d_weight = None
        if weight is not None:
            d_x = _input_gradient(d_out, laid(weight, d_out.dtype), frames, stride, as_conv=cpu or differ)
        if x is not None:
            d_weight = _weight_gradient(d_out, x, taps, stride, weight_dtype, as_conv=differ and not cpu)
        return None, d_x, d_weight, bias_dtype and d_out.sum(0, dtype=bias_dtype), None


def _input_gradient(d_out: Tensor, weight: Tensor, frames: int, stride: int, as_conv: bool) -> Tensor:
    _, taps, channels = weight.shape
    d_x = d_out.new_empty(frames, channels)
    if as_conv:
        return _convolution_backward(d_out, d_x, weight, stride, 0)[0]
    # The first run overwrites the frames that it sees.
    d_x[len(d_out) * stride if taps >= stride else 0 :].zero_()
    for tap in range(0, taps, stride):
        seen = patches(d_x[tap:], len(d_out), min(stride, taps - tap), stride)
        seen.addmm_(d_out, weight[:, tap : tap + stride].flatten(1), beta=1 if tap else 0)
    return d_x


def _weight_gradient(d_out: Tensor, x: Tensor, taps: int, stride: int, dtype: torch.dtype, as_conv: bool) -> Tensor:
    shape = d_out.shape[1], taps, x.shape[1]
    if as_conv:
        return _convolution_backward(d_out, x, x.new_empty(shape), stride, 1)
    runs = [
        weight_gradient(d_out, patches(x[tap:], len(d_out), min(stride, taps - tap), stride), dtype)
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
