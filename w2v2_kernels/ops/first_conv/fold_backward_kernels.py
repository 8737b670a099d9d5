"""The gradients of scale = gain r and shift = offset - scale w.m, where r = (w' S w + eps)^-1/2. All is float64.

With e = d_scale - d_shift w.m, a channel has d_gain = e r, d_variance = -e gain r^3 / 2 and d_centre = -d_shift scale,
and so d_w = 2 d_variance S w + d_centre m. Every patch p of the clip gets the same affine map of itself, summed over
channels: d_p = sum w (2 d_variance w.(p - m) + d_centre) / count.

`_fold_backward` has a program per clip, which walks over the channels. It writes that map as a matrix for a patch with
a one appended. `_fold_samples` adds up what the map gives each sample in each of the patches that cover it.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..launch import Kernel
from .kernels import SPLITS, load_patches, pool_moments


def fold_group_norm(
    gpu: Gpu,
    samples: Tensor | None,
    spans: Tensor,
    moments: Tensor,
    weight: Tensor,
    stride: int,
    gain: Tensor,
    eps: float,
    d_scale: Tensor,
    d_shift: Tensor,
) -> tuple[Tensor | None, ...]:
    """The gradients of the samples if they are given, and of the weight, gain and offset."""
    (clips, *_, width), (channels, taps) = moments.shape, weight.shape
    shares = weight.new_empty(clips, taps + 2, channels, dtype=torch.float32)
    maps = None if samples is None else moments.new_empty(clips, width, width)
    _fold_backward(
        gpu, (clips,), moments=moments, weight=weight, gain=gain.contiguous(), d_scale=d_scale.contiguous(),
        d_shift=d_shift.contiguous(), shares=shares, maps=maps, eps=eps,
        CHANNELS=channels, TAPS=taps, WIDTH=width, SPLITS=SPLITS, BLOCK=16, num_warps=8, num_stages=1,
    )  # fmt: skip
    d_samples = None
    if samples is not None:
        d_samples = torch.zeros_like(samples)
        _fold_samples(
            gpu, (clips, 4 * SPLITS), samples=samples, spans=spans, weight=weight, maps=maps, d_samples=d_samples,
            TAPS=taps, STRIDE=stride, WIDTH=width, BLOCK=128, num_warps=4, num_stages=1,
        )  # fmt: skip
    total = shares.sum(0)
    return d_samples, total[:taps].T[:, None], *total[taps:]


@Kernel
def _fold_backward(
    moments: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    d_scale: tl.tensor,
    d_shift: tl.tensor,
    shares: tl.tensor,
    maps: tl.tensor,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    clip = tl.program_id(0)
    tap = tl.arange(0, WIDTH)[None, :]
    count, mean, covariance = pool_moments(moments, clip, TAPS, WIDTH, SPLITS)
    mean = mean[None, :]
    shares += clip.to(tl.int64) * ((TAPS + 2) * CHANNELS)
    total = tl.zeros((WIDTH, WIDTH), tl.float64)
    for first in range(0, CHANNELS, BLOCK):
        channel = first + tl.arange(0, BLOCK)[:, None]
        real = channel < CHANNELS
        w = tl.load(weight + channel * TAPS + tap, real & (tap < TAPS), other=0.0).to(tl.float32).to(tl.float64)
        spread = tl.sum(w[:, None, :] * covariance[None, :, :], 2)
        r = 1 / tl.sqrt(tl.maximum(tl.sum(spread * w, 1, keep_dims=True), 0.0) + eps)
        scale = tl.load(gain + channel, real, other=0.0).to(tl.float32) * r
        centre = tl.sum(w * mean, 1, keep_dims=True)
        d_factor = tl.load(d_scale + clip * CHANNELS + channel, real, other=0.0)
        d_offset = tl.load(d_shift + clip * CHANNELS + channel, real, other=0.0)
        # A clip too short for a frame has no gradient, whatever it holds.
        used = (d_factor != 0) | (d_offset != 0)
        d_gain = (d_factor - d_offset * centre) * r
        twice_d_variance, d_centre = -d_gain * scale * r, -d_offset * scale
        d_w = twice_d_variance * spread + d_centre * mean
        tl.store(shares + tap * CHANNELS + channel, tl.where(used, d_w, 0.0), real & (tap < TAPS))
        tl.store(shares + TAPS * CHANNELS + channel, tl.where(used, d_gain, 0.0), real)
        tl.store(shares + (TAPS + 1) * CHANNELS + channel, d_offset, real)
        if maps is not None:
            d_z = tl.where(tap == TAPS, d_centre - twice_d_variance * centre, twice_d_variance * w)
            total += tl.sum(w[:, :, None] * tl.where(used, d_z, 0.0)[:, None, :], 0)
    if maps is not None:
        tl.store(maps + (clip * WIDTH + tap.T) * WIDTH + tap, total / count)


@Kernel
def _fold_samples(
    samples: tl.tensor,
    spans: tl.tensor,
    weight: tl.tensor,
    maps: tl.tensor,
    d_samples: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    clip, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    start = tl.load(spans + 2 * clip)
    length = tl.load(spans + 2 * clip + 1).to(tl.int32)
    column = tl.arange(0, WIDTH)[None, :]
    for first in range(split * BLOCK, length, splits * BLOCK):
        sample = first + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK, WIDTH), tl.float64)
        for back in tl.static_range((TAPS + STRIDE - 1) // STRIDE):
            patch, tap = sample // STRIDE - back, (sample % STRIDE + back * STRIDE)[:, None]
            patches, whole = load_patches(samples + start, length, tl.maximum(patch, 0), TAPS, STRIDE, WIDTH)
            patches = tl.where(column == TAPS, 1.0, patches.to(weight.dtype.element_ty).to(tl.float32))
            covers = whole & (patch[:, None] >= 0) & (tap < TAPS)
            slopes = tl.load(maps + (clip * WIDTH + tap) * WIDTH + column, covers, other=0.0)
            total += tl.where(slopes == 0, 0.0, slopes * patches)
        tl.store(d_samples + start + sample, tl.sum(total, 1).to(tl.float32), sample < length)
