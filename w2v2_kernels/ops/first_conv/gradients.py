"""The autograd nodes of the first layer. Neither saves anything larger than the waveform."""

from typing import Any

import torch
from torch import Tensor

from ...packing import Audio
from ..backend import Gpu, dense, first_order
from ..layer_norm import Norm
from . import backward_kernels, fold_backward_kernels, kernels
from .plain import Slab, filters


class Fold(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        gpu: Gpu,
        audio: Audio,
        stride: int,
        eps: float,
        samples: Tensor,
        weight: Tensor,
        gain: Tensor,
        offset: Tensor,
    ) -> tuple[Tensor, Tensor]:
        rounded = filters(weight)
        (scale, shift), moments = kernels.fold_group_norm(gpu, audio, rounded, stride, Norm(gain, offset, eps))
        ctx.settings = gpu, audio.table, stride, eps, rounded.dtype
        ctx.save_for_backward(samples if ctx.needs_input_grad[4] else None, weight, gain, moments)
        return scale, shift

    @staticmethod
    @first_order
    def backward(ctx: Any, d_scale: Tensor, d_shift: Tensor) -> tuple[Tensor | None, ...]:
        gpu, spans, stride, eps, dtype = ctx.settings
        samples, weight, gain, moments = ctx.saved_tensors
        gradients = fold_backward_kernels.fold_group_norm(
            gpu, samples, spans, moments, dense(weight[:, 0], dtype), stride, gain, eps, d_scale, d_shift
        )
        return _wanted(ctx, gradients)


class FirstConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: kernels.Layer,
        slab: Slab,
        padded: Tensor,
        samples: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor,
        shift: Tensor,
    ) -> Tensor:
        ctx.settings = layer, slab
        ctx.save_for_backward(samples, weight, bias, scale, shift)
        return kernels.first_conv(layer, slab._replace(zero_spare=True), samples, padded, bias, scale, shift)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        layer, slab = ctx.settings
        samples, weight, *vectors = ctx.saved_tensors
        operands = layer.arguments(slab, samples, kernels.padded(weight, d_out.dtype), *vectors)
        for_samples, *for_parameters = ctx.needs_input_grad[3:]
        gradients = backward_kernels.first_conv(layer, slab, operands, d_out, for_samples, any(for_parameters))
        return _wanted(ctx, gradients)


def _wanted(ctx: Any, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Those asked for of `gradients`, which are the last inputs'. Autograd casts each to its input's dtype."""
    gradients = (None,) * (len(ctx.needs_input_grad) - len(gradients)) + gradients
    return tuple(one if wanted else None for one, wanted in zip(gradients, ctx.needs_input_grad, strict=True))
