"""out[row, c] = gelu(norm(weight[c] . patch[row] + bias[c])), where a patch is `TAPS` samples of the row's clip.

`_patch_moments` and `_fold` turn a group norm into a scale and a shift per clip and channel. `SPLITS` programs share a
clip, each summing `patch' patch` in float64 with a one appended to the patch, so that the same matrix holds the second
moments, the sums and the count.

`_first_conv` is bound by its write. A program takes up to `BLOCK_M` rows of one slot, and so of one clip, reads their
patches straight from the waveform, and walks over the channels. The product is so cheap that for a layer norm it is
simply done twice, first for the statistics.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...packing import Audio, Layout
from ..backend import Gpu, dense
from ..launch import Kernel, cdiv, power_of_two
from ..layer_norm import Norm
from ..primitives import gelu, locate
from .plain import ClipAffine, Slab

SPLITS = 16
TILES = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 1}


class Layer(NamedTuple):
    """What is the same for every slab. `eps` is a layer norm's, and None for a folded group norm."""

    gpu: Gpu
    spans: Tensor
    layout: Layout
    taps: int
    stride: int
    eps: float | None
    gelu: bool

    def arguments(
        self, slab: Slab, samples: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor, shift: Tensor
    ) -> dict[str, Any]:
        """Those that the forward and backward kernels share. `weight` is `padded`."""
        return dict(  # noqa: C408
            samples=samples, spans=self.spans, offsets=self.layout.offsets, weight=weight,
            bias=None if bias is None else bias.contiguous(), scale=scale.contiguous(), shift=shift.contiguous(),
            first_slot=slab.first_slot, rows=slab.rows,
            CHANNELS=weight.shape[0], TAPS=self.taps, STRIDE=self.stride, WIDTH=weight.shape[1],
            ROWS_PER_SLOT=slab.rows_per_slot, GAP=slab.gap, LAYER_NORM=self.eps is not None, GELU=self.gelu,
        )  # fmt: skip


def padded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`[channels, 1, taps]` as `[channels, WIDTH]` in `dtype`, for wide loads."""
    taps = weight.shape[2]
    return F.pad(dense(weight.detach()[:, 0], dtype), (0, power_of_two(taps, 16) - taps))


def fold_group_norm(gpu: Gpu, audio: Audio, weight: Tensor, stride: int, norm: Norm) -> tuple[ClipAffine, Tensor]:
    """The folded norm, and the moments that it came from. `weight` is `[channels, taps]`."""
    clips, (channels, taps) = len(audio.lengths), weight.shape
    width = power_of_two(taps + 1, 16)
    moments = weight.new_empty(clips, SPLITS, width, width, dtype=torch.float64)
    _patch_moments(
        gpu, (clips, SPLITS), samples=audio.samples, spans=audio.table, weight=weight, moments=moments,
        TAPS=taps, STRIDE=stride, WIDTH=width, BLOCK=128, num_warps=4, num_stages=1,
    )  # fmt: skip
    scale, shift = weight.new_empty(2, clips, channels, dtype=torch.float32)
    _fold(
        gpu, (clips, cdiv(channels, 32)), moments=moments, weight=weight, gain=norm.weight.contiguous(),
        offset=norm.bias.contiguous(), scale=scale, shift=shift, eps=norm.eps,
        CHANNELS=channels, TAPS=taps, WIDTH=width, SPLITS=SPLITS, BLOCK=32, num_warps=4, num_stages=1,
    )  # fmt: skip
    return ClipAffine(scale, shift), moments


def first_conv(
    layer: Layer, slab: Slab, samples: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor, shift: Tensor
) -> Tensor:
    out = weight.new_empty(slab.rows, weight.shape[0])
    _first_conv(
        layer.gpu, (cdiv(slab.rows, slab.rows_per_slot), cdiv(slab.rows_per_slot, TILES["BLOCK_M"])),
        **layer.arguments(slab, samples, weight, bias, scale, shift), out=out, clips=layer.layout.clips,
        eps=layer.eps or 0.0, ZERO_SPARE=slab.zero_spare, **TILES,
    )  # fmt: skip
    return out


@triton.jit
def load_patches(
    samples: tl.tensor,
    length: tl.tensor,
    patch: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`[patches, WIDTH]`, zero past the taps and for patches that do not fit the clip, and which ones do."""
    tap = tl.arange(0, WIDTH)[None, :]
    first = patch[:, None] * STRIDE
    whole = first + TAPS <= length
    return tl.load(samples + first + tap, whole & (tap < TAPS), other=0.0), whole


@Kernel
def _patch_moments(
    samples: tl.tensor,
    spans: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    clip, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    samples += tl.load(spans + 2 * clip)
    length = tl.load(spans + 2 * clip + 1).to(tl.int32)
    tap = tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH, WIDTH), tl.float64)
    patch = split * BLOCK + tl.arange(0, BLOCK)
    # Loading a step ahead hides the latency. It also hides from Triton 3.6 that the operand was once 16 bits wide,
    # for which it would choose a layout that float64 products do not have.
    ahead, whole = load_patches(samples, length, patch, TAPS, STRIDE, WIDTH)
    for _ in range(split * BLOCK, tl.cdiv(length, STRIDE), splits * BLOCK):
        # The statistics are those of the samples as the convolution will see them, rounded.
        patches = ahead.to(weight.dtype.element_ty).to(tl.float32)
        patches = tl.where(whole & (tap[None, :] == TAPS), 1.0, patches).to(tl.float64)
        patch += splits * BLOCK
        ahead, whole = load_patches(samples, length, patch, TAPS, STRIDE, WIDTH)
        total = tl.dot(patches.T, patches, total, out_dtype=tl.float64)
    tl.store(moments + ((clip * splits + split) * WIDTH + tap[:, None]) * WIDTH + tap[None, :], total)


@Kernel
def _fold(
    moments: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    clip = tl.program_id(0)
    tap = tl.arange(0, WIDTH)
    _, mean, covariance = pool_moments(moments, clip, TAPS, WIDTH, SPLITS)

    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < CHANNELS
    w = tl.load(weight + channel[:, None] * TAPS + tap[None, :], real[:, None] & (tap[None, :] < TAPS), other=0.0)
    w = w.to(tl.float32).to(tl.float64)
    variance = tl.maximum(tl.sum(tl.sum(w[:, None, :] * covariance[None, :, :], 2) * w, 1), 0.0)
    factor = (tl.load(gain + channel, real, other=0.0).to(tl.float32) / tl.sqrt(variance + eps)).to(tl.float32)
    centre = tl.sum(w * mean[None, :], 1) * factor
    tl.store(scale + clip * CHANNELS + channel, factor, real)
    tl.store(
        shift + clip * CHANNELS + channel, tl.load(offset + channel, real, other=0.0).to(tl.float32) - centre, real
    )


@triton.jit
def pool_moments(
    moments: tl.tensor, clip: tl.tensor, TAPS: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count, mean and covariance of a clip's patches."""
    tap = tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH, WIDTH), tl.float64)
    for split in tl.range(SPLITS, loop_unroll_factor=4):
        total += tl.load(moments + ((clip * SPLITS + split) * WIDTH + tap[:, None]) * WIDTH + tap[None, :])
    sums = tl.sum(tl.where(tap[:, None] == TAPS, total, 0.0), 0)
    count = tl.maximum(tl.sum(tl.where(tap == TAPS, sums, 0.0)), 1.0)
    mean = sums / count
    covariance = total / count - mean[:, None] * mean[None, :]
    return count, mean, covariance


@Kernel
def _first_conv(
    samples: tl.tensor,
    spans: tl.tensor,
    offsets: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    clips: tl.int32,
    first_slot: tl.int32,
    rows: tl.int32,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS_PER_SLOT: tl.constexpr,
    GAP: tl.constexpr,
    LAYER_NORM: tl.constexpr,
    GELU: tl.constexpr,
    ZERO_SPARE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    clip, frame = locate(first_slot + slot, offsets, clips, GAP)
    row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    samples, length = clip_span(samples, spans, offsets, clip, ZERO_SPARE)
    patches, whole = load_patches(samples, length, frame * ROWS_PER_SLOT + row, TAPS, STRIDE, WIDTH)
    patches = patches.to(weight.dtype.element_ty)

    if LAYER_NORM:
        mean, inverse = row_statistics(patches, weight, bias, eps, CHANNELS, BLOCK_N)
    else:
        scale += clip * CHANNELS
        shift += clip * CHANNELS

    out += slot.to(tl.int64) * (ROWS_PER_SLOT * CHANNELS)
    wanted = (row < ROWS_PER_SLOT) & (slot * ROWS_PER_SLOT + row < rows)
    for first in range(0, CHANNELS, BLOCK_N):
        channel = first + tl.arange(0, BLOCK_N)
        y = convolve(patches, weight, bias, channel, CHANNELS)
        if LAYER_NORM:
            y = y * inverse - mean * inverse
        y = y * load_channels(scale, channel, CHANNELS) + load_channels(shift, channel, CHANNELS)
        if GELU:
            y = gelu(y, out.dtype.element_ty)
        if ZERO_SPARE:
            y = tl.where(whole, y, 0.0)
        tl.store(out + row[:, None] * CHANNELS + channel[None, :], y, wanted[:, None] & (channel < CHANNELS)[None, :])


@triton.jit
def row_statistics(
    patches: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The layer norm's mean and inverse standard deviation, each `[rows, 1]`."""
    BLOCK_M: tl.constexpr = patches.shape[0]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, CHANNELS, BLOCK_N):
        y = convolve(patches, weight, bias, first + tl.arange(0, BLOCK_N), CHANNELS)
        sums += y
        squares += y * y
    mean = tl.sum(sums, 1, keep_dims=True) * (1 / CHANNELS)
    variance = tl.sum(squares, 1, keep_dims=True) * (1 / CHANNELS) - mean * mean
    inverse = tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    return mean, inverse


@triton.jit
def clip_span(
    samples: tl.tensor, spans: tl.tensor, offsets: tl.tensor, clip: tl.tensor, ZERO_SPARE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A clip's samples and how many there are. With `ZERO_SPARE`, a clip without frames has none."""
    samples += tl.load(spans + 2 * clip)
    length = tl.load(spans + 2 * clip + 1).to(tl.int32)
    if ZERO_SPARE:
        length = tl.where(tl.load(offsets + clip + 1) > tl.load(offsets + clip), length, 0)
    return samples, length


@triton.jit
def convolve(
    patches: tl.tensor, weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = patches.shape[1]
    w = tl.load(
        weight + channel[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], channel[:, None] < CHANNELS, other=0.0
    )
    y = exact_dot(patches, w.T)
    if bias is not None:
        y += load_channels(bias, channel, CHANNELS)
    return y


@triton.jit
def exact_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Never plain TF32: the norm magnifies whatever rounding does to a loud, low tone or a DC offset."""
    return tl.dot(a, b, input_precision="tf32x3" if b.dtype == tl.float32 else "ieee")


@triton.jit
def load_channels(vector: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(vector + channel, channel < CHANNELS, other=0.0).to(tl.float32)[None, :]
