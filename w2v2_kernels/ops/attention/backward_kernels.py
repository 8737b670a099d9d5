"""Attention's gradients, from probabilities p that are computed again. With m the dropout's mask times its gain:

    delta = sum(d_out out)          d_s = p (m d_out v' - delta)
    d_q = scale d_s k               d_k = scale d_s' q               d_v = (m p)' d_out
    d_gate = the rows' sums of d_s table                              d_table = the diagonals' sums of d_s gate

In the first launch a program holds `HELD` queries of one head, walks over its clip's keys `STEP` at a time, and writes
d_q and delta. In the second it holds keys, walks over the queries, and writes d_k and d_v. Every result has one writer,
so there are no atomics, and the same bits come out each time. Both follow the layout's tile table.

The first launch also makes the bias's gradients. Every `STEP` queries write a table's worth of sums, for a last launch
to add up. With WavLM's reach those take about 1.5 times the queries' memory.

A row of d_s sums to zero but for rounding. Where scores are large because keys are, that residue times the keys would
swamp d_q, so the first launch takes out the residue times the mean key, p k. Likewise for d_gate.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...packing import QUERY_TILE, Layout
from ..backend import Gpu
from ..dropout import Dropout, dropout_arguments
from ..launch import Kernel, keywords
from ..primitives import keeps
from . import kernels, toeplitz
from .bias import RelativeBias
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
    # With a bias's gradients Hopper's spills a few values, but any smaller tile takes twice the instructions.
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
    bias: RelativeBias | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The operands' gradients as `[frames, 3, heads, head]`, then the table's and the gate's.

    The operands are `readable`, the bias is float32, and the other tensors are contiguous. `needs` says which of those
    five gradients are wanted, and the others may be None or mean nothing.
    """
    _, needs_key, needs_value, needs_table, needs_gate = needs
    frames, heads, head = query.shape
    allocate = query.new_empty if layout.exact else query.new_zeros
    d_operands = allocate(frames, 3, heads, head)
    settings = tiles(gpu, query.dtype, head)
    grid = kernels.grid(layout, heads, settings.HELD)
    shared = dict(
        query=query, key=key, value=value, d_out=d_out, statistics=statistics, d_operands=d_operands,
        deltas=statistics.new_empty(heads, frames), tiles=layout.tiles, frames=frames, scale=scale,
        base_2_scale=scale * kernels.LOG2_E, **dropout_arguments(dropout, query), **toeplitz.arguments(bias),
        HEADS=heads, HEAD=head, STRIDE=query.stride(0), **keywords(settings),
    )  # fmt: skip
    d_gate = allocate(frames, heads, dtype=torch.float32) if needs_gate else None
    shares = None
    if bias is not None and needs_table:
        shares = bias.table.new_zeros(len(layout.tiles), heads, QUERY_TILE // settings.STEP, bias.table.shape[1])
    _attention_d_query(gpu, grid, out=out, d_table=shares, d_gate=d_gate, reach=bias.reach if bias else 0, **shared)
    if needs_key or needs_value:
        _attention_d_key_value(gpu, grid, **shared)
    return d_operands, None if shares is None else shares.sum((0, 2)), d_gate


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
    table: tl.tensor,
    gate: tl.tensor,
    span: tl.int32,
    d_table: tl.tensor,
    d_gate: tl.tensor,
    reach: tl.int32,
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
    if q[0].dtype != tl.float32:
        tl.store(deltas + line + rows, delta, rows < end)

    d_q, mean_key = zeros(q), zeros(q)
    residue = tl.zeros((HELD,), tl.float32)
    if table is not None:
        corner = start - row.to(tl.int32)
        table = toeplitz.middle(table, head, span)
        gates = tl.load(gate + rows * HEADS + head, rows < end, other=0.0)[:, None]
        d_gates, mean_entry = tl.zeros((HELD,), tl.float32), tl.zeros((HELD,), tl.float32)
    stop = keys
    if d_table is not None:
        # If the loop might not run, ptxas waits for each of its matrix instructions in turn.
        stop = tl.maximum(keys, 1)
        d_table = toeplitz.middle(d_table, tl.program_id(0) * (HELD // STEP), reach)
        before = tl.zeros((HELD, STEP), tl.float32)
        ends = tl.zeros((HELD // STEP, STEP), tl.float32), tl.zeros((HELD // STEP, STEP), tl.float32)
    for first in range(0, stop, STEP):
        skip = tl.cast(first, tl.int64) * STRIDE
        k = centred(load(key + skip, keys - first, STRIDE, HEAD, STEP, MAIN, TAIL), centre)
        v = load(value + skip, keys - first, STRIDE, HEAD, STEP, MAIN, TAIL)
        columns = first + tl.arange(0, STEP)[None, :]
        scores = pairwise(q, k, TAIL)
        d_p = pairwise(d_o, v, TAIL)
        if table is not None:
            entries = toeplitz.entries(table, span, corner + first, HELD, STEP, False)
            scores = tl.fma(toeplitz.unscaled(gates, base_2_scale), entries, scores)
        p = tl.exp2(tl.where(columns < keys, scores * base_2_scale - peak, -float("inf"))) * inverse
        if seed is not None:
            d_p = tl.where(keeps((rows * HEADS + head)[:, None], columns, seed, site, threshold), d_p, 0.0) * gain
        d_s = p * (d_p - delta[:, None])
        rounded = d_s.to(q[0].dtype)
        residue += tl.sum(rounded.to(tl.float32), 1)
        d_q = accumulate(d_q, rounded, k, TAIL)
        mean_key = accumulate(mean_key, p, k, TAIL)
        if d_gate is not None:
            d_gates += tl.sum(rounded.to(tl.float32) * entries, 1)
            mean_entry += tl.sum(p * entries, 1)
        if d_table is not None:
            ends = toeplitz.sum_diagonals(d_table, reach, corner + first, before, d_s * gates, ends)
            before = d_s * gates
    if q[0].dtype == tl.float32:
        # Here the residue is all delta's own error, so the keys' gradient can be rid of it too.
        tl.store(deltas + line + rows, delta + residue, rows < end)
    d_q = d_q[0] - residue[:, None] * mean_key[0], d_q[1] - residue[:, None] * mean_key[1]
    store(d_operands + row * (3 * WIDTH) + column, d_q, scale, queries, 3 * WIDTH, HEAD, TAIL)
    if d_gate is not None:
        tl.store(d_gate + rows * HEADS + head, d_gates - residue * mean_entry, rows < end)
    if d_table is not None:
        corner += tl.cdiv(stop, STEP) * STEP
        ends = toeplitz.sum_diagonals(d_table, reach, corner, before, tl.zeros_like(before), ends)
        toeplitz.store_ends(d_table, reach, ends)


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
    table: tl.tensor,
    gate: tl.tensor,
    span: tl.int32,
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
        if table is not None:
            gates = tl.load(gate + rows * HEADS + head, rows < end, other=0.0)[None, :]
            entries = toeplitz.entries(toeplitz.middle(table, head, span), span, row - first, STEP, HELD, True)
            scores = tl.fma(toeplitz.unscaled(gates, base_2_scale), entries, scores)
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
