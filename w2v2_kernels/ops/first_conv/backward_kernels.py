"""The gradients of out = gelu(n scale + shift), where z = weight . patch + bias is computed again from the waveform.

With g = d_out gelu', d_shift = sum g and d_scale = sum g n over rows. For a folded group norm n is z and d_z = g scale.
For a layer norm n = (z - mean) inverse, and d_z = inverse (g scale - a - n b), where a and b are the means over
channels of g scale and g scale n. Then d_weight = sum d_z patch', d_bias = sum d_z and d_patch = d_z . weight.

`_first_conv_rows` sums over channels, tiled as the forward is: each row's mean, inverse, a and b, and d_patch if the
samples want it, which `_overlap_add` gathers into theirs. `_first_conv_channels` sums over rows: a program takes
`BLOCK_N` channels and its turn of one clip's tiles, channels first, so that d_z is the next product's left operand.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Kernel, cdiv
from ..primitives import gelu_slope, locate
from .kernels import Layer, clip_span, convolve, exact_dot, load_channels, load_patches, row_statistics
from .plain import Slab

ROW_TILES = {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 2}
CHANNEL_TILES = {"BLOCK_M": 32, "BLOCK_N": 64, "num_warps": 4, "num_stages": 2}
ROWS_PER_SPLIT = 1024
"""Rows of an average clip that one program sums. Its results are then a few percent of what it read."""


def first_conv(
    layer: Layer, slab: Slab, operands: dict[str, Any], d_out: Tensor, for_samples: bool, for_parameters: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of the samples, weight, bias, scale and shift. `operands` are `layer.arguments`."""
    gpu, clips, taps, layer_norm = layer.gpu, layer.layout.clips, layer.taps, layer.eps is not None
    d_out, channels = d_out.contiguous(), d_out.shape[1]
    statistics = d_out.new_empty(slab.rows, 4, dtype=torch.float32) if layer_norm else None
    d_patches = d_out.new_empty(slab.rows, operands["WIDTH"], dtype=torch.float32) if for_samples else None
    if layer_norm or for_samples:
        _first_conv_rows(
            gpu, (cdiv(slab.rows, slab.rows_per_slot), cdiv(slab.rows_per_slot, ROW_TILES["BLOCK_M"])), **operands,
            d_out=d_out, statistics=statistics, d_patches=d_patches, clips=clips, eps=layer.eps or 0.0, **ROW_TILES,
        )  # fmt: skip
    average = cdiv(layer.layout.frames + clips, clips) * slab.rows_per_slot
    splits = cdiv(min(average, slab.rows), ROWS_PER_SPLIT)

    d_samples = None
    if for_samples:
        d_samples = torch.zeros_like(operands["samples"])
        geometry = ("spans", "offsets", "first_slot", "rows", "TAPS", "STRIDE", "WIDTH", "ROWS_PER_SLOT", "GAP")
        _overlap_add(
            gpu, (clips * splits,), **{name: operands[name] for name in geometry}, d_patches=d_patches,
            d_samples=d_samples, splits=splits, BLOCK=512, num_warps=4, num_stages=1,
        )  # fmt: skip
    if not for_parameters:
        return d_samples, None, None, None, None

    shares = d_out.new_empty(clips, splits, taps + 3, channels, dtype=torch.float32)
    _first_conv_channels(
        gpu, (clips * splits * cdiv(channels, CHANNEL_TILES["BLOCK_N"]),), **operands, d_out=d_out,
        statistics=statistics, shares=shares, splits=splits, **CHANNEL_TILES,
    )  # fmt: skip
    if layer_norm:
        total = shares.sum((0, 1))
        return d_samples, total[:taps].T[:, None], *total[taps:]
    by_clip = shares.sum(1)
    return d_samples, by_clip[:, :taps].sum(0).T[:, None], None, by_clip[:, taps + 1], by_clip[:, taps + 2]


@Kernel
def _first_conv_rows(
    samples: tl.tensor,
    spans: tl.tensor,
    offsets: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    d_out: tl.tensor,
    statistics: tl.tensor,
    d_patches: tl.tensor,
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    clip, frame = locate(first_slot + slot, offsets, clips, GAP)
    within = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    samples, length = clip_span(samples, spans, offsets, clip, True)
    patches, whole = load_patches(samples, length, frame * ROWS_PER_SLOT + within, TAPS, STRIDE, WIDTH)
    patches = patches.to(weight.dtype.element_ty)
    row = slot.to(tl.int64) * ROWS_PER_SLOT + within[:, None]
    real = whole & (within[:, None] < ROWS_PER_SLOT) & (row < rows)
    d_out += row * CHANNELS

    if LAYER_NORM:
        mean, inverse = row_statistics(patches, weight, bias, eps, CHANNELS, BLOCK_N)
        a = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        b = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, CHANNELS, BLOCK_N):
            channel = first + tl.arange(0, BLOCK_N)
            n = convolve(patches, weight, bias, channel, CHANNELS) * inverse - mean * inverse
            d_n = _through_affine(n, d_out, real, scale, shift, channel, CHANNELS, GELU)
            a += d_n
            b += d_n * n
        a = tl.sum(a, 1, keep_dims=True) * (1 / CHANNELS)
        b = tl.sum(b, 1, keep_dims=True) * (1 / CHANNELS)
        tl.store(statistics + 4 * row, mean, real)
        tl.store(statistics + 4 * row + 1, inverse, real)
        tl.store(statistics + 4 * row + 2, a, real)
        tl.store(statistics + 4 * row + 3, b, real)
    else:
        scale += clip * CHANNELS
        shift += clip * CHANNELS

    if d_patches is not None:
        tap = tl.arange(0, WIDTH)[None, :]
        total = tl.zeros((BLOCK_M, WIDTH), tl.float32)
        for first in range(0, CHANNELS, BLOCK_N):
            channel = first + tl.arange(0, BLOCK_N)
            n = convolve(patches, weight, bias, channel, CHANNELS)
            if LAYER_NORM:
                n = n * inverse - mean * inverse
            d_z = _through_affine(n, d_out, real, scale, shift, channel, CHANNELS, GELU)
            if LAYER_NORM:
                d_z = (d_z - a - n * b) * inverse
            w = tl.load(weight + channel[:, None] * WIDTH + tap, channel[:, None] < CHANNELS, other=0.0)
            total += exact_dot(d_z.to(w.dtype), w)
        tl.store(d_patches + row * WIDTH + tap, total, real)


@triton.jit
def _through_affine(
    n: tl.tensor,
    d_out: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    GELU: tl.constexpr,
) -> tl.tensor:
    """g scale, `[rows, channels]`. `d_out` points at each row."""
    gain = load_channels(scale, channel, CHANNELS)
    g = tl.load(d_out + channel[None, :], real & (channel < CHANNELS)[None, :], other=0.0).to(tl.float32)
    if GELU:
        g *= gelu_slope(n * gain + load_channels(shift, channel, CHANNELS), d_out.dtype.element_ty)
    return g * gain


@Kernel
def _first_conv_channels(
    samples: tl.tensor,
    spans: tl.tensor,
    offsets: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    d_out: tl.tensor,
    statistics: tl.tensor,
    shares: tl.tensor,
    first_slot: tl.int32,
    rows: tl.int32,
    splits: tl.int32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS_PER_SLOT: tl.constexpr,
    GAP: tl.constexpr,
    LAYER_NORM: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (CHANNELS + BLOCK_N - 1) // BLOCK_N
    share = tl.program_id(0) // ACROSS
    clip, split = share // splits, share % splits
    samples, length = clip_span(samples, spans, offsets, clip, True)
    origin, start, end = _patches_in_slab(offsets, clip, length, first_slot, rows, TAPS, STRIDE, ROWS_PER_SLOT, GAP)
    channel = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = (channel < CHANNELS)[:, None]
    tap = tl.arange(0, WIDTH)[None, :]
    w = tl.load(weight + channel[:, None] * WIDTH + tap, inside, other=0.0)
    if not LAYER_NORM:
        scale += clip * CHANNELS
        shift += clip * CHANNELS
    gain, offset = load_channels(scale, channel, CHANNELS).T, load_channels(shift, channel, CHANNELS).T
    if bias is not None:
        lift = load_channels(bias, channel, CHANNELS).T
    # The tensor cores truncate their sums, which a DC offset would magnify enough to show in float32.
    level = tl.load(samples, start < end, other=0.0).to(tl.float32) if w.dtype == tl.float32 else 0.0

    d_weight = tl.zeros((BLOCK_N, WIDTH), tl.float32)
    d_bias = tl.zeros((BLOCK_N, 1), tl.float32)
    d_scale = tl.zeros((BLOCK_N, 1), tl.float32)
    d_shift = tl.zeros((BLOCK_N, 1), tl.float32)
    for first in range(start + split * BLOCK_M, end, splits * BLOCK_M):
        patch = first + tl.arange(0, BLOCK_M)
        patches, _ = load_patches(samples, length, patch, TAPS, STRIDE, WIDTH)
        patches = patches.to(w.dtype)
        row, real = (origin + patch)[None, :], (patch < end)[None, :]
        g = tl.load(d_out + row * CHANNELS + channel[:, None], real & inside, other=0.0).to(tl.float32)
        n = exact_dot(w, patches.T)
        if bias is not None:
            n += lift
        if LAYER_NORM:
            inverse = tl.load(statistics + 4 * row + 1, real, other=0.0)
            n = n * inverse - tl.load(statistics + 4 * row, real, other=0.0) * inverse
        if GELU:
            g *= gelu_slope(n * gain + offset, w.dtype)
        if LAYER_NORM:
            d_scale += tl.sum(g * n, 1, keep_dims=True)
            d_shift += tl.sum(g, 1, keep_dims=True)
            a = tl.load(statistics + 4 * row + 2, real, other=0.0)
            g = (g * gain - a - n * tl.load(statistics + 4 * row + 3, real, other=0.0)) * inverse
        # Both sums take the same rounded values, so that what the group norm cancels between them does cancel.
        g = g.to(w.dtype)
        d_bias += tl.sum(g.to(tl.float32), 1, keep_dims=True)
        d_weight += exact_dot(g, patches - level if w.dtype == tl.float32 else patches)

    d_weight += level * d_bias
    if not LAYER_NORM:
        # A clip with no share in this slab adds nothing, even if its scale is NaN.
        d_scale, d_shift = tl.sum(d_weight * w, 1, keep_dims=True), d_bias
        d_weight *= tl.where(start < end, gain, 0.0)
    shares += share.to(tl.int64) * ((TAPS + 3) * CHANNELS) + channel[:, None]
    tl.store(shares + tap * CHANNELS, d_weight, inside & (tap < TAPS))
    tl.store(shares + TAPS * CHANNELS, d_bias, inside)
    tl.store(shares + (TAPS + 1) * CHANNELS, d_scale, inside)
    tl.store(shares + (TAPS + 2) * CHANNELS, d_shift, inside)


@Kernel
def _overlap_add(
    spans: tl.tensor,
    offsets: tl.tensor,
    d_patches: tl.tensor,
    d_samples: tl.tensor,
    first_slot: tl.int32,
    rows: tl.int32,
    splits: tl.int32,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS_PER_SLOT: tl.constexpr,
    GAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    clip, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    d_samples, length = clip_span(d_samples, spans, offsets, clip, True)
    origin, start, end = _patches_in_slab(offsets, clip, length, first_slot, rows, TAPS, STRIDE, ROWS_PER_SLOT, GAP)
    last = tl.where(start < end, (end - 1) * STRIDE + TAPS, 0)
    for first in range(start * STRIDE + split * BLOCK, last, splits * BLOCK):
        sample = first + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for back in tl.static_range((TAPS + STRIDE - 1) // STRIDE):
            patch, tap = sample // STRIDE - back, sample % STRIDE + back * STRIDE
            covers = (patch >= start) & (patch < end) & (tap < TAPS)
            total += tl.load(d_patches + (origin + patch) * WIDTH + tap, covers, other=0.0)
        tl.store(d_samples + sample, total, sample < last)


@triton.jit
def _patches_in_slab(
    offsets: tl.tensor,
    clip: tl.tensor,
    length: tl.tensor,
    first_slot: tl.tensor,
    rows: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS_PER_SLOT: tl.constexpr,
    GAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slab's row for the clip's first patch, which may lie outside it, and the range of patches that it holds."""
    frame = tl.load(offsets + clip)
    origin = (frame + clip * GAP - first_slot).to(tl.int64) * ROWS_PER_SLOT
    owned = (tl.load(offsets + clip + 1) - frame + GAP) * ROWS_PER_SLOT
    count = tl.minimum(tl.maximum(length - TAPS + STRIDE, 0) // STRIDE, owned)
    start = tl.minimum(tl.maximum(-origin, 0), count)
    return origin, start.to(tl.int32), tl.minimum(tl.maximum(rows - origin, 0), count).to(tl.int32)
