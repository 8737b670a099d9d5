"""out[t, g, o] = x[t, g, o] + gelu(bias[g, o] + sum over tap, i of w[g, o, i, tap] x[t + tap - TAPS // 2, g, i])

A group has only 48 to 120 channels, too few to keep the tensor cores fed. So one row of our product is `FOLD`
neighbouring frames. With a group's frames contiguous, that row's inputs are one run of `TAPS + FOLD - 1` frames, and
the weights of its frames are the same flat filter at `FOLD` shifts: a block-Toeplitz matrix that is never stored.

- `_tap_squares` and `_lay_filters` apply weight norm and write the filters, `[channels, taps, group]` between zeros.
- `_lay_frames` writes x as `[groups, slots, group]`. `GAP` slots of zeros lie around every clip, so many that no row
  touches two clips, even with a zero weight: 0 x NaN would leak. It also notes each slot's packed row.
- `_convolve` is a plain product over those two. A tile is `BLOCK_M` rows by `FOLD x BLOCK_OUT` columns.

The gradient of x is the same convolution of `d_out gelu'(sums)`, with flipped filters.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...packing import Layout
from ..backend import Gpu, dot_precision, product_dtype
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import dot, gelu, gelu_slope, locate

SPLITS = 128
SMALL = {"num_warps": 4, "num_stages": 1}

OVERRUN = 80
"""Further slots of zeros at the end, so that the weight's gradient can read whole blocks with no mask."""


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


class Plan:
    """The sizes of one call, and its launches. The backward pass makes the same ones with `flip`."""

    def __init__(self, gpu: Gpu, layout: Layout, weight: Tensor, *, training: bool) -> None:
        self.gpu, self.layout, self.dtype = gpu, layout, product_dtype(weight)
        self.channels, self.group, self.taps = channels, group, taps = weight.shape
        self.groups = channels // group
        self.tiles = tiles(gpu, self.dtype, group)
        fold = self.tiles.FOLD
        self.pitch = pitch = cdiv(group, 8) * 8  # Every shift of a filter must start on 16 bytes.
        self.depth = cdiv((taps + fold - 1) * pitch, self.tiles.BLOCK_K) * self.tiles.BLOCK_K
        reach = cdiv(self.depth, pitch)
        self.length = fold - 1 + reach
        # The weight's gradient pairs the frames of both passes, so in training one gap must suit both.
        self.gap = max(self.lead(flip=False) + fold - 1, reach - self.lead(flip=training) - 1)
        self.rows = cdiv(layout.frames + (layout.clips - 1) * self.gap, fold)
        self.slots = cdiv(self.rows * fold + reach + (OVERRUN if training else 0), 16) * 16
        self.shape = {"CHANNELS": channels, "GROUP": group, "PITCH": pitch}
        # A weight's gradient sums over all rows, so in training the spare ones must not hold NaN.
        self._allocate = torch.zeros_like if training and not layout.exact else torch.empty_like

    def lead(self, flip: bool) -> int:
        """How many frames a filter reads before its own."""
        return (self.taps - flip) // 2

    def tap_squares(self, weight: Tensor) -> Tensor:
        """`[SPLITS, taps]`, which sum to the square of each tap's norm."""
        squares, width = weight.new_empty(SPLITS, self.taps, dtype=torch.float32), power_of_two(self.taps)
        _tap_squares(
            self.gpu, (SPLITS,), weight=weight, squares=squares, ROWS=self.channels * self.group, TAPS=self.taps,
            BLOCK_TAPS=width, BLOCK=cdiv(8192, width), **SMALL,
        )  # fmt: skip
        return squares

    def lay_filters(self, weight: Tensor, magnitude: Tensor | None, squares: Tensor | None, flip: bool) -> Tensor:
        """With `flip` the taps run backwards, and inputs and outputs change places."""
        filters = weight.new_empty(self.channels, self.length, self.pitch, dtype=self.dtype)
        _lay_filters(
            self.gpu, (self.channels, cdiv(self.taps, 64)), weight=weight, magnitude=magnitude, squares=squares,
            filters=filters, TAPS=self.taps, BEFORE=self.tiles.FOLD - 1, LENGTH=self.length, SPLITS=SPLITS, FLIP=flip,
            BLOCK_GROUP=power_of_two(self.pitch), BLOCK=64, **self.shape, **SMALL,
        )  # fmt: skip
        return filters

    def lay_frames(self, x: Tensor, flip: bool, sums: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The frames of `x`, times GELU's slope at `sums` if given, and each slot's packed row."""
        frames = x.new_empty(self.groups, self.slots, self.pitch, dtype=self.dtype)
        homes = x.new_empty(self.slots, dtype=torch.int32)
        _lay_frames(
            self.gpu, (cdiv(self.slots, 64), self.groups), x=x, sums=sums, offsets=self.layout.offsets, frames=frames,
            homes=homes, clips=self.layout.clips, slots=self.slots, LEAD=self.lead(flip), GAP=self.gap,
            BLOCK_GROUP=power_of_two(self.pitch), BLOCK=64, **self.shape, **SMALL,
        )  # fmt: skip
        return frames, homes

    def convolve(
        self,
        x: Tensor,
        frames: Tensor,
        homes: Tensor,
        filters: Tensor,
        dtype: torch.dtype,
        *,
        flip: bool,
        residual: bool,
        bias: Tensor | None = None,
        gelu: bool = False,
        sums: Tensor | None = None,
    ) -> Tensor:
        """The result in `dtype`, from `x` as `lay_frames` laid it. `sums` receives the input of GELU."""
        out = self._allocate(x, dtype=dtype)
        grid = cdiv(self.group, self.tiles.BLOCK_OUT) * cdiv(self.rows, self.tiles.BLOCK_M), self.groups
        _convolve(
            self.gpu, grid, frames=frames, filters=filters, homes=homes, bias=bias, residual=x if residual else None,
            sums=sums, out=out, rows=self.rows, slots=self.slots, LEAD=self.lead(flip), LENGTH=self.length,
            DEPTH=self.depth, GELU=gelu, PRECISION=dot_precision(self.dtype, conv=True), **self.shape,
            **self.tiles._asdict(),
        )  # fmt: skip
        return out


def positional_conv(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    magnitude: Tensor | None,
    gelu: bool,
    residual: bool,
    sums: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The result, then the laid frames and the taps' squares, which the backward pass can use again."""
    x, weight = x.contiguous(), weight.contiguous()
    squares = None if magnitude is None else plan.tap_squares(weight)
    filters = plan.lay_filters(weight, magnitude, squares, flip=False)
    frames, homes = plan.lay_frames(x, flip=False)
    dtype = torch.promote_types(x.dtype, plan.dtype) if residual else plan.dtype
    bias = None if bias is None else bias.contiguous()
    out = plan.convolve(
        x, frames, homes, filters, dtype, flip=False, residual=residual, bias=bias, gelu=gelu, sums=sums
    )
    return out, frames, squares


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


@triton.jit
def sum_splits(parts: tl.tensor, tap: tl.tensor, TAPS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """The sums of `parts`, `[SPLITS, TAPS]`, for a column of taps. Past the last tap they are safe to divide by."""
    partial = tl.load(parts + tl.arange(0, SPLITS)[None, :] * TAPS + tap, tap < TAPS, other=1.0)
    return tl.sum(partial, 1, keep_dims=True)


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
    FLIP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    tap = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    source = tl.arange(0, BLOCK_GROUP)[None, :]
    row = (channel // GROUP * GROUP + source) * GROUP + channel % GROUP if FLIP else channel * GROUP + source
    w = tl.load(weight + row * TAPS + tap, (source < GROUP) & (tap < TAPS), other=0.0)
    if magnitude is not None:
        length = tl.sqrt(sum_splits(squares, tap, TAPS, SPLITS))
        w = w.to(tl.float32) * (tl.load(magnitude + tap, tap < TAPS, other=0.0).to(tl.float32) / length)
    filters += channel * LENGTH * PITCH + source
    tl.store(filters + (BEFORE + (TAPS - 1 - tap if FLIP else tap)) * PITCH, w, (source < PITCH) & (tap < TAPS))
    if tl.program_id(1) == 0:
        tl.static_assert(LENGTH - TAPS <= BLOCK)
        tl.store(
            filters + tl.where(tap < BEFORE, tap, tap + TAPS) * PITCH, 0.0, (source < PITCH) & (tap < LENGTH - TAPS)
        )


@Kernel
def _lay_frames(
    x: tl.tensor,
    sums: tl.tensor,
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
    start = home.to(tl.int64)[:, None] * CHANNELS + group * GROUP
    x += start
    values = tl.load(x + channel, real[:, None] & (channel < GROUP), other=0.0)
    if sums is not None:
        at_gelu = tl.load(sums + start + channel, real[:, None] & (channel < GROUP), other=0.0).to(tl.float32)
        values = values.to(tl.float32) * gelu_slope(at_gelu, sums.dtype.element_ty)
    frames += (group.to(tl.int64) * slots + slot[:, None]) * PITCH
    tl.store(frames + channel, values, (slot < slots)[:, None] & (channel < PITCH))


@Kernel
def _convolve(
    frames: tl.tensor,
    filters: tl.tensor,
    homes: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    sums: tl.tensor,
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
    if sums is not None:
        at_gelu = total.to(sums.dtype.element_ty).reshape(BLOCK_M * FOLD, BLOCK_OUT)
    if GELU:
        total = gelu(total, out.dtype.element_ty)
    total = total.to(out.dtype.element_ty).reshape(BLOCK_M * FOLD, BLOCK_OUT)
    slot = first_row * FOLD + tl.arange(0, BLOCK_M * FOLD)
    home = tl.load(homes + LEAD + slot, slot < rows * FOLD, other=-1)[:, None]
    within = first_out + tl.arange(0, BLOCK_OUT)[None, :]
    at = home.to(tl.int64) * CHANNELS + group * GROUP + within
    real = (home >= 0) & (within < GROUP)
    if sums is not None:
        tl.store(sums + at, at_gelu, real)
    if residual is not None:
        total = total.to(tl.float32) + tl.load(residual + at, real, other=0.0).to(tl.float32)
    tl.store(out + at, total, real)
