"""out = softmax(scale q k') v per clip and head, with a running softmax. Operands are `[frames, heads, HEAD]`.

A program takes `BLOCK_M` queries of one head from the layout's tile table, so a short clip launches nothing idle, and
walks over that clip's keys. Scores stay in float32 and are masked with -inf: real checkpoints reach 18,000. Every load
is bounded by the clip, because 0 x NaN would leak from the next one.

Tiles are powers of two, so a head of 80 is a main part of 64 and a tail of 16, and a head of 120 is masked to 128.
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
from ..launch import Kernel, power_of_two


class Tiles(NamedTuple):
    MAIN: int
    TAIL: int
    BLOCK_M: int
    BLOCK_N: int
    num_warps: int
    num_stages: int


@functools.cache
def tiles(gpu: Gpu, dtype: torch.dtype, head: int) -> Tiles:
    parts = (64, power_of_two(head - 64, 16)) if 64 < head <= 96 else (power_of_two(head, 16), 0)
    if dtype == torch.float32:
        # Three products per dot need so many registers that wide heads spill on anything larger.
        return Tiles(*parts, 64 if gpu.hopper or head <= 96 else 32, 32 if head <= 64 else 16, 4, 2)
    return Tiles(*parts, 128, 64 if gpu.hopper or head <= 96 else 32, 8, 3)


def attention(gpu: Gpu, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float) -> Tensor:
    _, heads, head = query.shape
    strides = query.stride()
    if strides[1:] != (head, 1) or not strides == key.stride() == value.stride():
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        strides = (heads * head,)
    out = query.new_empty(query.shape)
    settings = tiles(gpu, query.dtype, head)
    _attention(
        gpu, (layout.tiles.shape[0] * heads * (QUERY_TILE // settings.BLOCK_M),),
        query=query, key=key, value=value, out=out, tiles=layout.tiles, scale=scale * math.log2(math.e),
        HEADS=heads, HEAD=head, STRIDE=strides[0], TILE=QUERY_TILE, **settings._asdict(),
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
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    PER_TILE: tl.constexpr = TILE // BLOCK_M
    program = tl.program_id(0)
    tiles += program // (PER_TILE * HEADS) * 4
    row = tl.load(tiles) + program % PER_TILE * BLOCK_M
    queries, start, keys = tl.load(tiles + 1) - row, tl.load(tiles + 2), tl.load(tiles + 3)
    if queries <= 0:
        return
    column = program // PER_TILE % HEADS * HEAD
    query += row.to(tl.int64) * STRIDE + column
    key += start.to(tl.int64) * STRIDE + column
    value += start.to(tl.int64) * STRIDE + column
    # SDPA does not follow the TF32 switch either.
    PRECISION: tl.constexpr = "tf32x3" if query.dtype.element_ty == tl.float32 else "ieee"

    q = _load(query, queries, STRIDE, HEAD, BLOCK_M, 0, MAIN)
    total = tl.zeros((BLOCK_M, MAIN), tl.float32)
    if TAIL:
        q_tail = _load(query, queries, STRIDE, HEAD, BLOCK_M, MAIN, TAIL)
        total_tail = tl.zeros((BLOCK_M, TAIL), tl.float32)
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)

    for first in range(0, keys, BLOCK_N):
        left = keys - first
        scores = tl.dot(q, _load(key, left, STRIDE, HEAD, BLOCK_N, 0, MAIN).T, input_precision=PRECISION)
        if TAIL:
            k_tail = _load(key, left, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
            scores = tl.dot(q_tail, k_tail.T, scores, input_precision=PRECISION)
        if left < BLOCK_N:
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < left, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 1)
        weights = weights.to(q.dtype)
        v = _load(value, left, STRIDE, HEAD, BLOCK_N, 0, MAIN)
        total = tl.dot(weights, v, total * decay[:, None], input_precision=PRECISION)
        if TAIL:
            v_tail = _load(value, left, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
            total_tail = tl.dot(weights, v_tail, total_tail * decay[:, None], input_precision=PRECISION)
        key += BLOCK_N * STRIDE
        value += BLOCK_N * STRIDE

    inverse = 1 / tl.where(keys > 0, mass, 1.0)[:, None]
    out += row.to(tl.int64) * (HEADS * HEAD) + column
    at, inside = _block(queries, HEADS * HEAD, HEAD, BLOCK_M, 0, MAIN)
    tl.store(out + at, total * inverse, inside)
    if TAIL:
        at_tail, inside_tail = _block(queries, HEADS * HEAD, HEAD, BLOCK_M, MAIN, TAIL)
        tl.store(out + at_tail, total_tail * inverse, inside_tail)


@triton.jit
def _block(
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets of `ROWS` frames by `WIDTH` channels from `FIRST`, and which of them exist."""
    down, across = tl.arange(0, ROWS)[:, None], FIRST + tl.arange(0, WIDTH)[None, :]
    inside = down < rows
    if FIRST + WIDTH > HEAD:
        inside &= across < HEAD
    return down * STRIDE + across, inside


@triton.jit
def _load(
    operand: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    at, inside = _block(rows, STRIDE, HEAD, ROWS, FIRST, WIDTH)
    return tl.load(operand + at, inside, other=0.0)
