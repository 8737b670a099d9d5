"""out = softmax(scale q k' + bias) v per clip and head, with a running softmax. Operands are `[frames, heads, HEAD]`.

A program takes `BLOCK_M` queries of one head from the layout's tile table, so a short clip launches nothing idle, and
walks over that clip's keys. Scores stay in float32 and are masked with -inf: real checkpoints reach 18,000. Every load
is bounded by the clip, because 0 x NaN would leak from the next one.

For the backward pass it keeps each query's log-sum-exp in two parts, `[heads, 2, frames]`: the peak of its scores in
base 2, and the inverse of the mass under that peak. Added to a peak of 26,000, the mass would keep only three digits.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...packing import QUERY_TILE, Layout
from ..backend import Gpu
from ..dropout import Dropout, dropout_arguments
from ..launch import Kernel, keywords, power_of_two
from ..primitives import keeps
from . import toeplitz
from .bias import RelativeBias
from .blocks import accumulate, assignment, centre_of, centred, load, pairwise, store, zeros

LOG2_E = math.log2(math.e)


class Tiles(NamedTuple):
    MAIN: int
    TAIL: int
    BLOCK_M: int
    BLOCK_N: int
    num_warps: int
    num_stages: int
    PEEL: bool = True


@functools.cache
def tiles(gpu: Gpu, dtype: torch.dtype, head: int) -> Tiles:
    whole, split = (power_of_two(head, 16), 0), (64, power_of_two(head - 64, 16))
    if dtype == torch.float32:
        # Three products per dot need so many registers that anything larger spills.
        if head <= 64:
            return Tiles(*whole, 64, 32 if gpu.hopper else 16, 4, 2, PEEL=False)
        return Tiles(*split, 64 if gpu.hopper or head <= 80 else 32, 16, 4, 2, PEEL=False)
    parts = split if 64 < head <= 96 else whole
    return Tiles(*parts, 128, 64 if gpu.hopper or head <= 96 else 32, 8, 3)


def grid(layout: Layout, heads: int, rows: int) -> tuple[int]:
    return (layout.tiles.shape[0] * heads * (QUERY_TILE // rows),)


def readable(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The operands with dense frames and one stride between them, as the kernels need. Most are so already."""
    strides = query.stride()
    if strides[1:] == (query.shape[2], 1) and strides == key.stride() == value.stride():
        return query, key, value
    # `contiguous` would leave any stride on an axis of one.
    return torch.stack((query, key, value), 1).unbind(1)  # type: ignore[return-value]


def attention(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    dropout: Dropout | None,
    bias: RelativeBias | None,
    statistics: Tensor | None = None,
) -> Tensor:
    """The operands are `readable`, and the bias is float32.

    Training passes `statistics` to be filled, and gets zeros in spare rows.
    """
    frames, heads, head = query.shape
    out = query.new_empty(query.shape) if statistics is None or layout.exact else query.new_zeros(query.shape)
    settings = tiles(gpu, query.dtype, head)
    _attention(
        gpu, grid(layout, heads, settings.BLOCK_M), query=query, key=key, value=value, out=out, tiles=layout.tiles,
        scale=scale * LOG2_E, statistics=statistics, frames=frames, **dropout_arguments(dropout, query),
        **toeplitz.arguments(bias), HEADS=heads, HEAD=head, STRIDE=query.stride(0), **keywords(settings),
    )  # fmt: skip
    return out


@Kernel
def _attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    scale: tl.float32,
    statistics: tl.tensor,
    frames: tl.int32,
    seed: tl.tensor,
    site: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    table: tl.tensor,
    gate: tl.tensor,
    span: tl.int32,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PEEL: tl.constexpr,
) -> None:
    row, head, start, end, keys = assignment(tiles, HEADS, BLOCK_M)
    queries = end - row
    if queries <= 0:
        return
    column = head * HEAD
    query += row.to(tl.int64) * STRIDE + column
    key += start.to(tl.int64) * STRIDE + column
    value += start.to(tl.int64) * STRIDE + column
    out += row.to(tl.int64) * (HEADS * HEAD) + column
    rows = row + tl.arange(0, BLOCK_M)
    lanes = (rows * HEADS + head)[:, None]

    centre = centre_of(key, keys, STRIDE, HEAD, MAIN, TAIL)
    q = load(query, queries, STRIDE, HEAD, BLOCK_M, MAIN, TAIL)
    total = zeros(q)
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    gates = None
    if table is not None:
        table = toeplitz.middle(table, head, span)
        gates = toeplitz.unscaled(tl.load(gate + lanes, rows[:, None] < end, other=0.0), scale)

    odd = 0
    if PEEL:
        # The keys left over from whole blocks go first, and the loop needs no mask. After the loop, they would make
        # ptxas wait for each of its matrix instructions in turn.
        odd = keys - tl.maximum(keys - 1, 0) // BLOCK_N * BLOCK_N
        k = centred(load(key, odd, STRIDE, HEAD, BLOCK_N, MAIN, TAIL), centre)
        v = load(value, odd, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
        scores = toeplitz.biased(pairwise(q, k, TAIL), gates, table, span, start - row)
        total, peak, mass = _absorb(scores, v, odd, total, peak, mass, scale, lanes, 0, seed, site, threshold, TAIL)
    for first in range(odd, keys, BLOCK_N):
        skip = tl.cast(first, tl.int64) * STRIDE
        k = centred(load(key + skip, None if PEEL else keys - first, STRIDE, HEAD, BLOCK_N, MAIN, TAIL), centre)
        v = load(value + skip, None if PEEL else keys - first, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
        scores = toeplitz.biased(pairwise(q, k, TAIL), gates, table, span, start - row + first)
        total, peak, mass = _absorb(
            scores, v, None if PEEL else keys - first, total, peak, mass, scale, lanes, first, seed, site, threshold,
            TAIL,
        )  # fmt: skip

    inverse = 1 / tl.where(keys > 0, mass, 1.0)
    if statistics is not None:
        statistics += head.to(tl.int64) * 2 * frames + rows
        tl.store(statistics, peak, rows < end)
        tl.store(statistics + frames, inverse, rows < end)
    if seed is not None:
        inverse *= gain
    store(out, total, inverse[:, None], queries, HEADS * HEAD, HEAD, TAIL)


@triton.jit
def _absorb(
    scores: tl.tensor,
    v: tl.tuple,
    keys: tl.tensor,
    total: tl.tuple,
    peak: tl.tensor,
    mass: tl.tensor,
    scale: tl.tensor,
    lanes: tl.tensor,
    first: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    TAIL: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """One step of the running softmax, over a block's first `keys` keys or, for None, all of them.

    For dropout, `lanes` are the queries' rows, and `first` is the block's first column.
    """
    across = tl.arange(0, scores.shape[1])[None, :]
    if keys is not None:
        # With no keys at all, one of zeros keeps the softmax finite and the result zero.
        scores = tl.where(across < tl.maximum(keys, 1), scores, -float("inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    if seed is not None:
        weights = tl.where(keeps(lanes, first + across, seed, site, threshold), weights, 0.0)
    weights = weights.to(v[0].dtype)
    return accumulate((total[0] * decay[:, None], total[1] * decay[:, None]), weights, v, TAIL), new_peak, mass
