"""d_w[g, o, i, tap] = sum over t of d_sums[t, g, o] x[t + tap - TAPS // 2, g, i], where d_sums = d_out gelu'(sums)

Both factors are laid as `[groups, slots, group]`, with zeros between the clips, so the sum runs over slots. A group is
too narrow for a tile, so the taps are shared between the two sides of the product: a row is a channel of d_sums at one
of `FOLD` neighbouring shifts, and a column is a channel of x at a shift that is a multiple of `FOLD`. Every pair of
shifts is another tap, so nothing is computed twice, and no tile shares its sum with another.

- `_correlate` is that product, in tiles of `BLOCK_M x BLOCK_N`. It writes d_w in float32 as `[channels, taps, group]`.
- `_tap_products` sums d_w v over each tap, for weight norm: w = g v / |v|.
- `_filter_gradients` writes d_g = sum(d_w v) / |v| and d_v = (d_w - v d_g / |v|) g / |v|, in the weight's own layout.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Gpu, dot_precision, first_order
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import dot
from .kernels import OVERRUN, SMALL, SPLITS, Plan, positional_conv, sum_splits


class PositionalConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        magnitude: Tensor | None,
        gelu: bool,
        residual: bool,
    ) -> Tensor:
        _, _, for_weight, _, for_magnitude, *_ = ctx.needs_input_grad
        sums = x.new_empty(x.shape, dtype=plan.dtype) if gelu else None
        out, frames, squares = positional_conv(plan, x, weight, bias, magnitude, gelu, residual, sums)
        ctx.settings = plan, residual, x.dtype, None if bias is None else bias.dtype
        ctx.save_for_backward(frames if for_weight or for_magnitude else None, sums, weight, magnitude, squares)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        plan, residual, x_dtype, bias_dtype = ctx.settings
        _, for_x, for_weight, for_bias, for_magnitude, *_ = ctx.needs_input_grad
        frames, sums, weight, magnitude, squares = ctx.saved_tensors
        d_out, weight = d_out.contiguous(), weight.contiguous()
        d_sums, homes = plan.lay_frames(d_out, flip=True, sums=sums)
        d_x = d_weight = d_bias = d_magnitude = None
        if for_x:
            filters = plan.lay_filters(weight, magnitude, squares, flip=True)
            d_x = plan.convolve(d_out, d_sums, homes, filters, x_dtype, flip=True, residual=residual)
        if for_bias:
            d_bias = d_sums[..., : plan.group].sum(1, dtype=torch.float32).flatten().to(bias_dtype)
        if for_weight or for_magnitude:
            d_weight = torch.empty_like(weight) if for_weight else None
            d_magnitude = torch.empty_like(magnitude) if for_magnitude else None
            filter_gradients(plan, correlate(plan, frames, d_sums), weight, magnitude, squares, d_weight, d_magnitude)
        return None, d_x, d_weight, d_bias, d_magnitude, None, None


class Tiles(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


@functools.cache
def tiles(gpu: Gpu, dtype: torch.dtype, group: int) -> Tiles:
    if dtype == torch.float32:
        # Hopper must transpose the columns' float32 in shared memory, which a tall tile spreads over more work.
        return Tiles(256 if gpu.hopper else 128, 64, 32, 8, 3)
    if not gpu.hopper:
        return Tiles(128, 128, 32, 4, 4)
    # 16 groups of 48 or 80 make 144 or 400 wide tiles, just over a whole number of waves on 132 multiprocessors.
    return Tiles(128, 256, 64, 8, 4) if -group % 64 <= 8 else Tiles(128, 128, 64, 4, 3)


def correlate(plan: Plan, frames: Tensor, d_sums: Tensor) -> Tensor:
    """d_w as `[channels, taps, pitch]`."""
    settings, lead = tiles(plan.gpu, plan.dtype, plan.group), plan.lead(flip=True)
    fold = min(8, lead + 1)  # The shifts of d_sums start in the zeros before its first frame.
    assert fold + settings.BLOCK_K <= OVERRUN
    height, width = fold * plan.pitch, cdiv(plan.taps, fold) * plan.pitch
    d_filters = frames.new_empty(plan.channels, plan.taps, plan.pitch, dtype=torch.float32)
    _correlate(
        plan.gpu, (cdiv(height, settings.BLOCK_M) * cdiv(width, settings.BLOCK_N), plan.groups), frames=frames,
        d_sums=d_sums, d_filters=d_filters, depth=plan.rows * plan.tiles.FOLD + fold - 1, slots=plan.slots,
        GROUP=plan.group, PITCH=plan.pitch, TAPS=plan.taps, LEAD=lead, FOLD=fold, HEIGHT=height, WIDTH=width,
        PRECISION=dot_precision(plan.dtype, conv=True), **settings._asdict(),
    )  # fmt: skip
    return d_filters


def filter_gradients(
    plan: Plan,
    d_filters: Tensor,
    weight: Tensor,
    magnitude: Tensor | None,
    squares: Tensor | None,
    d_weight: Tensor | None,
    d_magnitude: Tensor | None,
) -> None:
    """Fill `d_weight` and `d_magnitude`, either or both, from the gradient of the normalised filters."""
    parts = power_of_two(cdiv(plan.channels, 8))
    grid = parts, cdiv(plan.taps, 32)
    shared = {"TAPS": plan.taps, "PARTS": parts, "BLOCK_GROUP": power_of_two(plan.pitch), "BLOCK": 32}
    shared |= plan.shape | SMALL
    products = None
    if squares is not None:
        products = squares.new_empty(parts, plan.taps)
        _tap_products(plan.gpu, grid, d_filters=d_filters, weight=weight, products=products, **shared)
    _filter_gradients(
        plan.gpu, grid, d_filters=d_filters, weight=weight, magnitude=magnitude, squares=squares, products=products,
        d_weight=d_weight, d_magnitude=d_magnitude, SPLITS=SPLITS, **shared,
    )  # fmt: skip


@Kernel
def _correlate(
    frames: tl.tensor,
    d_sums: tl.tensor,
    d_filters: tl.tensor,
    depth: tl.int32,
    slots: tl.int32,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    TAPS: tl.constexpr,
    LEAD: tl.constexpr,
    FOLD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    group = tl.program_id(1)
    row = tl.program_id(0) // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)

    # Rows and columns past the end wrap round, which saves the loop its masks and keeps its loads wide.
    k = tl.arange(0, BLOCK_K)
    start = group.to(tl.int64) * slots * PITCH
    d_at = (row % HEIGHT)[:, None] + (LEAD - FOLD + 1 + k[None, :]) * PITCH
    x_at = column % WIDTH // PITCH * (FOLD * PITCH) + column % PITCH
    # Without the hint, groups of 120 are read one value at a time.
    x_at = tl.max_contiguous(tl.multiple_of(x_at, 8), 8)[None, :] + k[:, None] * PITCH
    d_sums += start
    frames += start
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(0, depth, BLOCK_K):
        total = dot(tl.load(d_sums + d_at), tl.load(frames + x_at), total, PRECISION)
        d_sums += BLOCK_K * PITCH
        frames += BLOCK_K * PITCH

    shift, channel, column = row[:, None] // PITCH, row[:, None] % PITCH, column[None, :]
    tap = column // PITCH * FOLD + FOLD - 1 - shift
    at = ((group * GROUP + channel) * TAPS + tap) * PITCH + column % PITCH
    tl.store(d_filters + at, total, (shift < FOLD) & (channel < GROUP) & (tap < TAPS))


@triton.jit
def _filter_tile(
    GROUP: tl.constexpr, PITCH: tl.constexpr, TAPS: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's taps, their places in a channel of `d_filters` and of the weight, and which of those are real."""
    tap = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    source = tl.arange(0, BLOCK_GROUP)[None, :]
    return tap, tap * PITCH + source, source * TAPS + tap, (source < GROUP) & (tap < TAPS)


@Kernel
def _tap_products(
    d_filters: tl.tensor,
    weight: tl.tensor,
    products: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    TAPS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    tap, laid, at, real = _filter_tile(GROUP, PITCH, TAPS, BLOCK_GROUP, BLOCK)
    total = tl.zeros((BLOCK, BLOCK_GROUP), tl.float32)
    for channel in range(part, CHANNELS, PARTS):
        d_w = tl.load(d_filters + channel * TAPS * PITCH + laid, real, other=0.0)
        total += d_w * tl.load(weight + channel * GROUP * TAPS + at, real, other=0.0).to(tl.float32)
    tl.store(products + part * TAPS + tap, tl.sum(total, 1, keep_dims=True), tap < TAPS)


@Kernel
def _filter_gradients(
    d_filters: tl.tensor,
    weight: tl.tensor,
    magnitude: tl.tensor,
    squares: tl.tensor,
    products: tl.tensor,
    d_weight: tl.tensor,
    d_magnitude: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    TAPS: tl.constexpr,
    SPLITS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    tap, laid, at, real = _filter_tile(GROUP, PITCH, TAPS, BLOCK_GROUP, BLOCK)
    if magnitude is not None:
        length = tl.sqrt(sum_splits(squares, tap, TAPS, SPLITS))
        d_g = sum_splits(products, tap, TAPS, PARTS) / length
        if d_magnitude is not None and part == 0:
            tl.store(d_magnitude + tap, d_g, tap < TAPS)
        along, gain = d_g / length, tl.load(magnitude + tap, tap < TAPS, other=0.0).to(tl.float32) / length
    if d_weight is not None:
        for channel in range(part, CHANNELS, PARTS):
            d_w = tl.load(d_filters + channel * TAPS * PITCH + laid, real, other=0.0)
            if magnitude is not None:
                v = tl.load(weight + channel * GROUP * TAPS + at, real, other=0.0).to(tl.float32)
                d_w = (d_w - v * along) * gain
            tl.store(d_weight + channel * GROUP * TAPS + at, d_w, real)
