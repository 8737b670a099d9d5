"""out = softmax(scale q k') v per clip and head, with a running softmax. Operands are `[frames, heads, HEAD]`.

A program takes `BLOCK_M` queries of one head from the layout's tile table, so a short clip launches nothing idle, and
walks over that clip's keys. Scores stay in float32 and are masked with -inf: real checkpoints reach 18,000. Every load
is bounded by the clip, because 0 x NaN would leak from the next one.

Tiles are powers of two, so a head of 80 is a main part of 64 and a tail of 16, and a head of 120 is masked to 128.
Blocks are pairs of those two parts. Without a tail the second is never used, and compiles to nothing.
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
    PEEL: bool = True


@functools.cache
def tiles(gpu: Gpu, dtype: torch.dtype, head: int) -> Tiles:
    whole, split = (power_of_two(head, 16), 0), (64, power_of_two(head - 64, 16))
    if dtype == torch.float32:
        # Three products per dot need so many registers that anything larger spills.
        if head <= 64:
            return Tiles(*whole, 64, 32, 4, 2, PEEL=False)
        return Tiles(*split, 64 if gpu.hopper or head <= 80 else 32, 16, 4, 2, PEEL=False)
    parts = split if 64 < head <= 96 else whole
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
    PEEL: tl.constexpr,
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
    out += row.to(tl.int64) * (HEADS * HEAD) + column

    q = _load(query, queries, STRIDE, HEAD, BLOCK_M, MAIN, TAIL)
    total = tl.zeros(q[0].shape, tl.float32), tl.zeros(q[1].shape, tl.float32)
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)

    odd = 0
    if PEEL:
        # The keys left over from whole blocks go first, and the loop needs no mask. After the loop, they would make
        # ptxas wait for each of its matrix instructions in turn.
        odd = keys - tl.maximum(keys - 1, 0) // BLOCK_N * BLOCK_N
        k = _load(key, odd, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
        v = _load(value, odd, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
        total, peak, mass = _absorb(q, k, v, odd, total, peak, mass, scale, TAIL)
    for first in range(odd, keys, BLOCK_N):
        skip = tl.cast(first, tl.int64) * STRIDE
        k = _load(key + skip, None if PEEL else keys - first, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
        v = _load(value + skip, None if PEEL else keys - first, STRIDE, HEAD, BLOCK_N, MAIN, TAIL)
        total, peak, mass = _absorb(q, k, v, None if PEEL else keys - first, total, peak, mass, scale, TAIL)

    inverse = 1 / tl.where(keys > 0, mass, 1.0)[:, None]
    at, inside = _block(queries, HEADS * HEAD, HEAD, BLOCK_M, 0, MAIN)
    tl.store(out + at, total[0] * inverse, inside)
    if TAIL:
        at_tail, inside_tail = _block(queries, HEADS * HEAD, HEAD, BLOCK_M, MAIN, TAIL)
        tl.store(out + at_tail, total[1] * inverse, inside_tail)


@triton.jit
def _absorb(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    keys: tl.tensor,
    total: tl.tuple,
    peak: tl.tensor,
    mass: tl.tensor,
    scale: tl.tensor,
    TAIL: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """One step of the running softmax, over a block's first `keys` keys or, for None, all of them."""
    # SDPA does not follow the TF32 switch either.
    PRECISION: tl.constexpr = "tf32x3" if q[0].dtype == tl.float32 else "ieee"
    scores = tl.dot(q[0], tl.trans(k[0]), input_precision=PRECISION)
    if TAIL:
        scores = tl.dot(q[1], tl.trans(k[1]), scores, input_precision=PRECISION)
    if keys is not None:
        # With no keys at all, one of zeros keeps the softmax finite and the result zero.
        scores = tl.where(tl.arange(0, scores.shape[1])[None, :] < tl.maximum(keys, 1), scores, -float("inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    weights = weights.to(q[0].dtype)
    main, tail = total
    main = tl.dot(weights, v[0], main * decay[:, None], input_precision=PRECISION)
    if TAIL:
        tail = tl.dot(weights, v[1], tail * decay[:, None], input_precision=PRECISION)
    return (main, tail), new_peak, mass


@triton.jit
def _load(
    operand: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    at, inside = _block(rows, STRIDE, HEAD, ROWS, 0, MAIN)
    main = tl.load(operand + at, inside, other=0.0)
    if TAIL:
        at_tail, inside_tail = _block(rows, STRIDE, HEAD, ROWS, MAIN, TAIL)
        return main, tl.load(operand + at_tail, inside_tail, other=0.0)
    else:
        return main, main


@triton.jit
def _block(
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets of `ROWS` frames by `WIDTH` channels from `FIRST`, and which are in the head and the first `rows`."""
    down, across = tl.arange(0, ROWS)[:, None], FIRST + tl.arange(0, WIDTH)[None, :]
    inside = across < HEAD
    if rows is not None:
        inside = inside & (down < rows)
    return down * STRIDE + across, inside
