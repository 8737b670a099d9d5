"""The backward pass of out = gelu(layer_norm(total)), total = x + dropout(residual).

    d_total += (g - mean(g) - normed mean(g normed)) / deviation,   with g = d_out gelu' weight

Only `total` is kept, and the statistics are taken again. A program walks over blocks of whole frames, sums their shares
of the weight's and the bias's gradients in registers, and writes those once, for a second launch to add up.
"""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..backend import Gpu, first_order
from ..dropout import Dropout, dropout_arguments
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import drop, gelu_slope
from . import kernels
from .kernels import standardize


class LayerNorm(torch.autograd.Function):
    """Takes the arguments of `kernels.layer_norm`, and always keeps the sum."""

    @staticmethod
    def forward(
        ctx: Any,
        gpu: Gpu,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None,
        dropout: Dropout | None,
        gelu: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor | None, Tensor]:
        total, out = kernels.layer_norm(gpu, x, weight, bias, eps, residual, dropout, gelu, dtype, residual is not None)
        ctx.set_materialize_grads(False)
        ctx.settings = gpu, eps, dropout, gelu, x.dtype, None if residual is None else residual.dtype
        ctx.save_for_backward(x if total is None else total, weight, bias)
        return total, out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_total: Tensor | None, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, bias = ctx.saved_tensors
        gpu, eps, dropout, gelu, x_dtype, residual_dtype = ctx.settings
        frames, channels = total.shape
        settings = tiles(channels)
        programs = min(cdiv(frames, settings["BLOCK_M"]), 2 * gpu.multiprocessors)
        total = total.contiguous()
        d_x = torch.empty_like(total, dtype=x_dtype)
        differs = residual_dtype is not None and (dropout is not None or residual_dtype != x_dtype)
        d_residual = torch.empty_like(total, dtype=residual_dtype) if differs else None
        shares = None
        if d_out is not None and (ctx.needs_input_grad[2] or ctx.needs_input_grad[3]):
            shares = total.new_empty(programs, 2, channels, dtype=torch.float32)
        _layer_norm_backward(
            gpu, (programs,), total=total, weight=weight.contiguous(), bias=bias.contiguous(),
            d_out=torch.zeros_like(d_x) if d_out is None else d_out.contiguous(),
            d_total=None if d_total is None else d_total.contiguous(), d_x=d_x, d_residual=d_residual, shares=shares,
            frames=frames, eps=eps, **dropout_arguments(dropout, total), CHANNELS=channels, GELU=gelu, **settings,
        )  # fmt: skip
        d_weight, d_bias = (None, None) if shares is None else shares.sum(0).unbind()
        if residual_dtype is not None and not differs:
            d_residual = d_x
        return None, d_x, d_weight, d_bias, None, d_residual, None, None, None


@functools.cache
def tiles(channels: int) -> dict[str, int]:
    width = power_of_two(channels)
    # 16 values a thread, half of the forward pass's, since there are two running sums and three operands.
    warps = max(8, width // 512)
    return {"BLOCK_M": 512 * warps // width, "BLOCK_N": width, "num_warps": warps, "num_stages": 1}


@Kernel
def _layer_norm_backward(
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    d_out: tl.tensor,
    d_total: tl.tensor,
    d_x: tl.tensor,
    d_residual: tl.tensor,
    shares: tl.tensor,
    seed: tl.tensor,
    site: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    frames: tl.int32,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    channel = tl.arange(0, BLOCK_N)[None, :]
    real = channel < CHANNELS
    scale = tl.load(weight + channel, real, other=0.0).to(tl.float32)
    d_scale = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    d_shift = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

    for first in range(program * BLOCK_M, frames, tl.num_programs(0) * BLOCK_M):
        frame = first + tl.arange(0, BLOCK_M)[:, None]
        inside = (frame < frames) & real
        at = frame.to(tl.int64) * CHANNELS + channel
        values = tl.load(total + at, inside, other=0.0).to(tl.float32)
        slope = tl.load(d_out + at, inside, other=0.0).to(tl.float32)
        if d_total is not None:
            bypass = tl.load(d_total + at, inside, other=0.0)
        if GELU:
            # A frame that straddles two clips has no gradient, and must not pass one clip's NaN to the other.
            values = tl.where(tl.max((slope != 0).to(tl.int32), 1, keep_dims=True) > 0, values, 0.0)
        normed, inverse = standardize(values, real, eps, CHANNELS, total.dtype.element_ty)
        if GELU:
            shift = tl.load(bias + channel, real, other=0.0).to(tl.float32)
            slope *= gelu_slope(normed * scale + shift, d_out.dtype.element_ty)
        d_scale += slope * normed
        d_shift += slope

        slope *= scale
        along = tl.sum(slope * normed, 1, keep_dims=True) * (1 / CHANNELS)
        slope = (slope - tl.sum(slope, 1, keep_dims=True) * (1 / CHANNELS) - normed * along) * inverse
        if d_total is not None:
            slope += bypass.to(tl.float32)
        tl.store(d_x + at, slope, inside)
        if d_residual is not None:
            tl.store(d_residual + at, drop(slope, frame, channel, seed, site, threshold, gain), inside)

    if shares is not None:
        shares += program * 2 * CHANNELS + channel
        tl.store(shares, tl.sum(d_scale, 0, keep_dims=True), real)
        tl.store(shares + CHANNELS, tl.sum(d_shift, 0, keep_dims=True), real)
