"""total = x + dropout(residual); out = gelu(layer_norm(total)), over the channels of `[frames, channels]`.

One pass, in float32. A program holds `BLOCK_M` whole frames in registers.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..dropout import Dropout, dropout_arguments
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import drop, gelu
from .plain import sum_dtype


@functools.cache
def tiles(channels: int) -> dict[str, int]:
    width = power_of_two(channels)
    # 32 values a thread. Up to 1024 channels that is one warp, whose sums need no shared memory.
    return {"BLOCK_M": max(1, 1024 // width), "BLOCK_N": width, "num_warps": max(1, width // 1024), "num_stages": 1}


def layer_norm(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    dropout: Dropout | None,
    gelu: bool,
    dtype: torch.dtype,
    keep_sum: bool,
) -> tuple[Tensor | None, Tensor]:
    frames, channels = x.shape
    x = x.contiguous()
    total = torch.empty_like(x, dtype=sum_dtype(x, residual)) if keep_sum else None
    out = torch.empty_like(x, dtype=dtype)
    settings = tiles(channels)
    _layer_norm(
        gpu, (cdiv(frames, settings["BLOCK_M"]),), x=x, residual=None if residual is None else residual.contiguous(),
        weight=weight.contiguous(), bias=bias.contiguous(), total=total, out=out, frames=frames, eps=eps,
        **dropout_arguments(dropout, x), CHANNELS=channels, GELU=gelu, **settings,
    )  # fmt: skip
    return total, out


@Kernel
def _layer_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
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
    frame = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.arange(0, BLOCK_N)[None, :]
    real = channel < CHANNELS
    inside = (frame < frames) & real
    at = frame * CHANNELS + channel

    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if residual is not None:
        update = tl.load(residual + at, inside, other=0.0).to(tl.float32)
        values += drop(update, frame, channel, seed, site, threshold, gain)
    scale = tl.load(weight + channel, real, other=0.0).to(tl.float32)
    shift = tl.load(bias + channel, real, other=0.0).to(tl.float32)
    if total is not None:
        tl.store(total + at, values, inside)

    values = standardize(values, real, eps, CHANNELS, x.dtype.element_ty)[0] * scale + shift
    if GELU:
        values = gelu(values, out.dtype.element_ty)
    tl.store(out + at, values, inside)


@triton.jit
def standardize(
    values: tl.tensor, real: tl.tensor, eps: tl.tensor, CHANNELS: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row with zero mean and unit variance over its `real` channels, and one over its deviation."""
    values = tl.where(real, values - tl.div_rn(tl.sum(values, 1, keep_dims=True), 1.0 * CHANNELS), 0.0)
    if dtype == tl.float32:
        # What rounding left of a large mean would show in float32.
        values = tl.where(real, values - tl.sum(values, 1, keep_dims=True) * (1 / CHANNELS), 0.0)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1 / CHANNELS) + eps)
    return values * inverse, inverse
