"""out[t, g, o] = x[t, g, o] + gelu(bias[g, o] + sum over tap, i of w[g, o, i, tap] x[t + tap - TAPS // 2, g, i])

A group has only 48 to 120 channels, too few to keep the tensor cores fed. So one row of our product is `FOLD`
neighbouring frames. With a group's frames contiguous, that row's inputs are one run of `TAPS + FOLD - 1` frames, and
the weights of its frames are the same flat filter at `FOLD` shifts: a block-Toeplitz matrix that is never stored.

- `_tap_squares` and `_lay_filters` apply weight norm and write the filters, `[channels, taps, group]` between zeros.
- `_lay_frames` writes x as `[groups, slots, group]`. `GAP` slots of zeros lie around every clip, so many that no row
  touches two clips, even with a zero weight: 0 x NaN would leak. It also notes each slot's packed row.
- `_convolve` is a plain product over those two. A tile is `BLOCK_M` rows by `FOLD x BLOCK_OUT` columns.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...packing import Layout
from ..backend import Gpu, dot_precision, product_dtype
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import dot, gelu, locate

SPLITS = 128


class Tiles(NamedTuple):
    FOLD: int
    BLOCK_OUT: int
    BLOCK_M: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


@functools.cache
def tiles(gpu: Gpu, dtype: torch.dtype, group: int) -> Tiles:
    if dtype == torch.float32:
        return Tiles(4, 16, 128, 32, 8, 3)
    if not gpu.hopper:
        return Tiles(8, 16, 128, 32, 4, 4)
    # Wider blocks of channels need less folding, but only suit groups that nearly fill them.
    return Tiles(4, 64, 128, 64, 8, 4) if -group % 64 <= 8 else Tiles(8, 16, 256, 64, 8, 4)


def positional_conv(
    gpu: Gpu,
    x: Tensor,
    layout: Layout,
    weight: Tensor,
    bias: Tensor | None,
    magnitude: Tensor | None,
    gelu: bool,
    residual: bool,
) -> Tensor:
    x, weight, dtype = x.contiguous(), weight.contiguous(), product_dtype(weight)
    channels, group, taps = weight.shape
    groups = channels // group
    settings = tiles(gpu, dtype, group)
    fold = settings.FOLD
    pitch = cdiv(group, 8) * 8  # Every shift of a filter must start on 16 bytes.
    depth = cdiv((taps + fold - 1) * pitch, settings.BLOCK_K) * settings.BLOCK_K
    reach = cdiv(depth, pitch)
    gap = max(taps // 2 + fold - 1, reach - taps // 2 - 1)
    shape = {"CHANNELS": channels, "GROUP": group, "PITCH": pitch, "BLOCK_GROUP": power_of_two(pitch)}
    small = {"num_warps": 4, "num_stages": 1}

    squares = None
    if magnitude is not None:
        squares = x.new_empty(SPLITS, taps, dtype=torch.float32)
        _tap_squares(
            gpu, (SPLITS,), weight=weight, squares=squares, ROWS=channels * group, TAPS=taps,
            BLOCK_TAPS=power_of_two(taps), BLOCK=cdiv(8192, power_of_two(taps)), **small,
        )  # fmt: skip
    filters = x.new_empty(channels, fold - 1 + reach, pitch, dtype=dtype)
    _lay_filters(
        gpu, (channels, cdiv(taps, 64)), weight=weight, magnitude=magnitude, squares=squares, filters=filters,
        TAPS=taps, BEFORE=fold - 1, LENGTH=filters.shape[1], SPLITS=SPLITS, BLOCK=64, **shape, **small,
    )  # fmt: skip

    rows = cdiv(layout.frames + (layout.clips - 1) * gap, fold)
    slots = cdiv(rows * fold + reach, 16) * 16
    frames = x.new_empty(groups, slots, pitch, dtype=dtype)
    homes = x.new_empty(slots, dtype=torch.int32)
    _lay_frames(
        gpu, (cdiv(slots, 64), groups), x=x, offsets=layout.offsets, frames=frames, homes=homes,
        clips=layout.clips, slots=slots, LEAD=taps // 2, GAP=gap, BLOCK=64, **shape, **small,
    )  # fmt: skip

    out = torch.empty_like(x, dtype=torch.promote_types(x.dtype, dtype) if residual else dtype)
    _convolve(
        gpu, (cdiv(group, settings.BLOCK_OUT) * cdiv(rows, settings.BLOCK_M), groups), frames=frames, filters=filters,
        homes=homes, bias=None if bias is None else bias.contiguous(), residual=x if residual else None, out=out,
        rows=rows, slots=slots, CHANNELS=channels, GROUP=group, PITCH=pitch, LEAD=taps // 2, LENGTH=filters.shape[1],
        DEPTH=depth, GELU=gelu, PRECISION=dot_precision(dtype, conv=True), **settings._asdict(),
    )  # fmt: skip
    return out


@Kernel
def _tap_squares(
    weight: tl.tensor,
    squares: tl.tensor,
    ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    split = tl.program_id(0)
    tap = tl.arange(0, BLOCK_TAPS)
    total = tl.zeros((BLOCK, BLOCK_TAPS), tl.float32)
    for first in range(split * BLOCK, ROWS, tl.num_programs(0) * BLOCK):
        row = first + tl.arange(0, BLOCK)[:, None]
        v = tl.load(weight + row * TAPS + tap[None, :], (row < ROWS) & (tap < TAPS)[None, :], other=0.0).to(tl.float32)
        total += v * v
    tl.store(squares + split * TAPS + tap, tl.sum(total, 0), tap < TAPS)


@Kernel
def _lay_filters(
    weight: tl.tensor,
    magnitude: tl.tensor,
    squares: tl.tensor,
    filters: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    TAPS: tl.constexpr,
    BEFORE: tl.constexpr,
    LENGTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    tap = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    source = tl.arange(0, BLOCK_GROUP)[None, :]
    w = tl.load(weight + (channel * GROUP + source) * TAPS + tap, (source < GROUP) & (tap < TAPS), other=0.0)
    if magnitude is not None:
        partial = tl.load(squares + tl.arange(0, SPLITS)[None, :] * TAPS + tap, tap < TAPS, other=1.0)
        length = tl.sqrt(tl.sum(partial, 1, keep_dims=True))
        w = w.to(tl.float32) * (tl.load(magnitude + tap, tap < TAPS, other=0.0).to(tl.float32) / length)
    filters += channel * LENGTH * PITCH + source
    tl.store(filters + (BEFORE + tap) * PITCH, w, (source < PITCH) & (tap < TAPS))
    if tl.program_id(1) == 0:
        tl.static_assert(LENGTH - TAPS <= BLOCK)
        tl.store(
            filters + tl.where(tap < BEFORE, tap, tap + TAPS) * PITCH, 0.0, (source < PITCH) & (tap < LENGTH - TAPS)
        )


@Kernel
def _lay_frames(
    x: tl.tensor,
    offsets: tl.tensor,
    frames: tl.tensor,
    homes: tl.tensor,
    clips: tl.int32,
    slots: tl.int32,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    LEAD: tl.constexpr,
    GAP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    group = tl.program_id(1)
    clip, frame = locate(slot - LEAD, offsets, clips, GAP)
    home = tl.load(offsets + clip) + frame
    real = (frame >= 0) & (home < tl.load(offsets + clip + 1))
    if group == 0:
        tl.store(homes + slot, tl.where(real, home, -1), slot < slots)

    channel = tl.arange(0, BLOCK_GROUP)[None, :]
    x += home.to(tl.int64)[:, None] * CHANNELS + group * GROUP
    values = tl.load(x + channel, real[:, None] & (channel < GROUP), other=0.0)
    frames += (group.to(tl.int64) * slots + slot[:, None]) * PITCH
    tl.store(frames + channel, values, (slot < slots)[:, None] & (channel < PITCH))


@Kernel
def _convolve(
    frames: tl.tensor,
    filters: tl.tensor,
    homes: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    slots: tl.int32,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    LEAD: tl.constexpr,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GELU: tl.constexpr,
    PRECISION: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (GROUP + BLOCK_OUT - 1) // BLOCK_OUT
    group = tl.program_id(1)
    first_row = tl.program_id(0) // ACROSS * BLOCK_M
    first_out = tl.program_id(0) % ACROSS * BLOCK_OUT

    # Rows and channels past the end repeat the last one, which saves the loop its masks.
    row = tl.minimum(first_row + tl.arange(0, BLOCK_M), rows - 1)
    column = tl.arange(0, FOLD * BLOCK_OUT)
    channel = group * GROUP + tl.minimum(first_out + column % BLOCK_OUT, GROUP - 1)
    k = tl.arange(0, BLOCK_K)[None, :]
    frames += (group.to(tl.int64) * slots + row[:, None] * FOLD) * PITCH + k
    filters += (channel * LENGTH + FOLD - 1 - column // BLOCK_OUT)[:, None] * PITCH + k
    total = tl.zeros((BLOCK_M, FOLD * BLOCK_OUT), tl.float32)
    for step in range(0, DEPTH, BLOCK_K):
        total = dot(tl.load(frames + step), tl.load(filters + step).T, total, PRECISION)

    if bias is not None:
        total += tl.load(bias + channel).to(tl.float32)[None, :]
    if GELU:
        total = gelu(total, out.dtype.element_ty)
    total = total.to(out.dtype.element_ty).reshape(BLOCK_M * FOLD, BLOCK_OUT)
    slot = first_row * FOLD + tl.arange(0, BLOCK_M * FOLD)
    home = tl.load(homes + LEAD + slot, slot < rows * FOLD, other=-1)[:, None]
    within = first_out + tl.arange(0, BLOCK_OUT)[None, :]
    at = home.to(tl.int64) * CHANNELS + group * GROUP + within
    real = (home >= 0) & (within < GROUP)
    if residual is not None:
        total = total.to(tl.float32) + tl.load(residual + at, real, other=0.0).to(tl.float32)
    tl.store(out + at, total, real)
