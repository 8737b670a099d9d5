"""total = x + residual; out = gelu(layer_norm(total)), over the channels of `[frames, channels]`.

One pass, in float32. A program holds `BLOCK_M` whole frames in registers.
"""

import functools

import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import gelu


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
    gelu: bool,
    total: Tensor | None,
    out: Tensor,
) -> None:
    frames, channels = x.shape
    settings = tiles(channels)
    _layer_norm(
        gpu, (cdiv(frames, settings["BLOCK_M"]),), x=x, residual=None if residual is None else residual.contiguous(),
        weight=weight.contiguous(), bias=bias.contiguous(), total=total, out=out, frames=frames, eps=eps,
        CHANNELS=channels, GELU=gelu, **settings,
    )  # fmt: skip


@Kernel
def _layer_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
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
        values += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    scale = tl.load(weight + channel, real, other=0.0).to(tl.float32)
    shift = tl.load(bias + channel, real, other=0.0).to(tl.float32)
    if total is not None:
        tl.store(total + at, values, inside)

    values = tl.where(real, values - tl.div_rn(tl.sum(values, 1, keep_dims=True), 1.0 * CHANNELS), 0.0)
    if x.dtype.element_ty == tl.float32:
        # What rounding left of a large mean would show in float32.
        values = tl.where(real, values - tl.sum(values, 1, keep_dims=True) * (1 / CHANNELS), 0.0)
    variance = tl.sum(values * values, 1, keep_dims=True) * (1 / CHANNELS)
    values = values * tl.rsqrt(variance + eps) * scale + shift
    if GELU:
        values = gelu(values, out.dtype.element_ty)
    tl.store(out + at, values, inside)
