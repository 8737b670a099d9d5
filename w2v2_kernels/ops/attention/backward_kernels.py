"""Attention's gradients, from probabilities p that are computed again. With m the dropout's mask times its gain:

    delta = sum(d_out out)          d_s = p (m d_out v' - delta)
    d_q = scale d_s k               d_k = scale d_s' q               d_v = (m p)' d_out

In the first launch a program holds `HELD` queries of one head, walks over its clip's keys `STEP` at a time, and writes
d_q and delta. In the second it holds keys, walks over the queries, and writes d_k and d_v. Every result has one writer,
so there are no atomics, and the same bits come out each time. Both follow the layout's tile table.

A row of d_s sums to zero but for rounding. Where scores are large because keys are, that residue times the keys would
swamp d_q, so the first launch takes out the residue times the mean key, p k.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...packing import Layout
from ..backend import Gpu
from ..dropout import Dropout, dropout_arguments
from ..launch import Kernel
from ..primitives import keeps
from . import kernels
from .blocks import accumulate, assignment, centre_of, centred, load, pairwise, store, zeros


class Tiles(NamedTuple):
    MAIN: int
    TAIL: int
    HELD: int
    STEP: int
    num_warps: int
    num_stages: int


@functools.cache
def tiles(gpu: Gpu, dtype: torch.dtype, head: int) -> Tiles:
    main, tail = kernels.tiles(gpu, dtype, head)[:2]
    if dtype != torch.float32:
        # With heads of 64, three programs share a multiprocessor, and one's hashing hides behind another's products.
        return Tiles(main, tail, 64, 32 if gpu.hopper or main <= 64 else 16, 4, 3)
    # Anything larger spills, and so does a tail of 16, which is too narrow for the warps to divide.
    if tail:
        return Tiles(main, max(tail, 32), 16, 16, 8 if tail > 32 else 4, 2)
    return Tiles(main, tail, 64 if gpu.hopper else 32, 16, 4, 2)


def gradients(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    statistics: Tensor,
    d_out: Tensor,
    layout: Layout,
    scale: float,
    dropout: Dropout | None,
    *,
    query_only: bool = False,
) -> Tensor:
    """`[frames, 3, heads, head]`. The operands are `readable`, and the other tensors contiguous."""
    frames, heads, head = query.shape
    d_operands = (query.new_empty if layout.exact else query.new_zeros)(frames, 3, heads, head)
    settings = tiles(gpu, query.dtype, head)
    grid = kernels.grid(layout, heads, settings.HELD)
    shared = dict(
        query=query, key=key, value=value, d_out=d_out, statistics=statistics, d_operands=d_operands,
        deltas=statistics.new_empty(heads, frames), tiles=layout.tiles, frames=frames, scale=scale,
        base_2_scale=scale * kernels.LOG2_E, **dropout_arguments(dropout, query),
        HEADS=heads, HEAD=head, STRIDE=query.stride(0), **settings._asdict(),
    )  # fmt: skip
    _attention_d_query(gpu, grid, out=out, **shared)
    if not query_only:
        _attention_d_key_value(gpu, grid, **shared)
    return d_operands


@Kernel
def _attention_d_query(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    statistics: tl.tensor,
    deltas: tl.tensor,
    d_operands: tl.tensor,
    tiles: tl.tensor,
    frames: tl.int32,
    scale: tl.float32,
    base_2_scale: tl.float32,
    seed: tl.tensor,
    site: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD
    row, head, start, end, keys = assignment(tiles, HEADS, HELD)
    queries = end - row
    if queries <= 0:
        return
    rows = row + tl.arange(0, HELD)
    row, column, line = row.to(tl.int64), head * HEAD, head.to(tl.int64) * frames
    key += start.to(tl.int64) * STRIDE + column
    value += start.to(tl.int64) * STRIDE + column

    centre = centre_of(key, keys, STRIDE, HEAD, MAIN, TAIL)
    q = load(query + row * STRIDE + column, queries, STRIDE, HEAD, HELD, MAIN, TAIL)
    o = load(out + row * WIDTH + column, queries, WIDTH, HEAD, HELD, MAIN, TAIL)
    d_o = load(d_out + row * WIDTH + column, queries, WIDTH, HEAD, HELD, MAIN, TAIL)
    peak = tl.load(statistics + 2 * line + rows, rows < end, other=0.0)[:, None]
    inverse = tl.load(statistics + 2 * line + frames + rows, rows < end, other=0.0)[:, None]
    delta = tl.sum(o[0].to(tl.float32) * d_o[0].to(tl.float32), 1)
    if TAIL:
        delta += tl.sum(o[1].to(tl.float32) * d_o[1].to(tl.float32), 1)
    tl.store(deltas + line + rows, delta, rows < end)

    d_q, mean_key = zeros(q), zeros(q)
    residue = tl.zeros((HELD,), tl.float32)
    for first in range(0, keys, STEP):
        skip = tl.cast(first, tl.int64) * STRIDE
        k = centred(load(key + skip, keys - first, STRIDE, HEAD, STEP, MAIN, TAIL), centre)
        v = load(value + skip, keys - first, STRIDE, HEAD, STEP, MAIN, TAIL)
        columns = first + tl.arange(0, STEP)[None, :]
        scores = pairwise(q, k, TAIL)
        d_p = pairwise(d_o, v, TAIL)
        p = tl.exp2(tl.where(columns < keys, scores * base_2_scale - peak, -float("inf"))) * inverse
        if seed is not None:
            d_p = tl.where(keeps((rows * HEADS + head)[:, None], columns, seed, site, threshold), d_p, 0.0) * gain
        d_s = (p * (d_p - delta[:, None])).to(q[0].dtype)
        residue += tl.sum(d_s.to(tl.float32), 1)
        d_q = accumulate(d_q, d_s, k, TAIL)
        mean_key = accumulate(mean_key, p, k, TAIL)
    d_q = d_q[0] - residue[:, None] * mean_key[0], d_q[1] - residue[:, None] * mean_key[1]
    store(d_operands + row * (3 * WIDTH) + column, d_q, scale, queries, 3 * WIDTH, HEAD, TAIL)


@Kernel
def _attention_d_key_value(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    statistics: tl.tensor,
    deltas: tl.tensor,
    d_operands: tl.tensor,
    tiles: tl.tensor,
    frames: tl.int32,
    scale: tl.float32,
    base_2_scale: tl.float32,
    seed: tl.tensor,
    site: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Scores are transposed here, keys by queries, so that they go from the registers into the next product."""
    WIDTH: tl.constexpr = HEADS * HEAD
    row, head, start, end, keys = assignment(tiles, HEADS, HELD)
    if end <= row:
        return
    held, columns = start + keys - row, row - start + tl.arange(0, HELD)[:, None]
    wide_row, column, line = row.to(tl.int64), head * HEAD, head.to(tl.int64) * frames

    centre = centre_of(key + start.to(tl.int64) * STRIDE + column, keys, STRIDE, HEAD, MAIN, TAIL)
    k = centred(load(key + wide_row * STRIDE + column, held, STRIDE, HEAD, HELD, MAIN, TAIL), centre)
    v = load(value + wide_row * STRIDE + column, held, STRIDE, HEAD, HELD, MAIN, TAIL)
    d_k, d_v = zeros(k), zeros(v)
    for first in range(start, tl.where(held > 0, end, start), STEP):
        skip = tl.cast(first, tl.int64)
        q = load(query + skip * STRIDE + column, end - first, STRIDE, HEAD, STEP, MAIN, TAIL)
        d_o = load(d_out + skip * WIDTH + column, end - first, WIDTH, HEAD, STEP, MAIN, TAIL)
        rows = first + tl.arange(0, STEP)
        peak = tl.load(statistics + 2 * line + rows, rows < end, other=0.0)[None, :]
        inverse = tl.load(statistics + 2 * line + frames + rows, rows < end, other=0.0)[None, :]
        delta = tl.load(deltas + line + rows, rows < end, other=0.0)[None, :]
        scores = pairwise(k, q, TAIL)
        d_p = pairwise(v, d_o, TAIL)
        p = tl.exp2(tl.where(columns < keys, scores * base_2_scale - peak, -float("inf"))) * inverse
        dropped = p
        if seed is not None:
            kept = keeps((rows * HEADS + head)[None, :], columns, seed, site, threshold)
            dropped, d_p = tl.where(kept, p, 0.0), tl.where(kept, d_p, 0.0) * gain
        d_v = accumulate(d_v, dropped, d_o, TAIL)
        d_k = accumulate(d_k, p * (d_p - delta), q, TAIL)
    d_operands += wide_row * (3 * WIDTH) + column
    store(d_operands + WIDTH, d_k, scale, end - row, 3 * WIDTH, HEAD, TAIL)
    store(d_operands + 2 * WIDTH, d_v, gain, end - row, 3 * WIDTH, HEAD, TAIL)
