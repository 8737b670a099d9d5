"""The relative bias on a tile of scores. It is constant along the tile's diagonals, and so is read and summed by them.

A score's offset is its key's index less its query's. `corner` is the offset of a tile's first score, and `table` points
at the entry for an offset of zero.
"""

import math
from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl

from ...packing import QUERY_TILE
from .bias import RelativeBias

_LOG2_E = tl.constexpr(math.log2(math.e))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MARGIN = 2 * QUERY_TILE


def arguments(bias: RelativeBias | None) -> dict[str, Any]:
    """For a kernel with the parameters `table`, `gate` and `span`. Without a bias, `table` is None.

    If a tile could pass the table's ends, those are repeated for more than a tile's range of offsets, out to `span`.
    The kernels then clamp once per tile. To clamp each score, even in a rare branch, takes so many registers that only
    half as many programs fit a multiprocessor.
    """
    if bias is None:
        return {"table": None, "gate": None, "span": 0}
    table, gate = bias
    if len(gate) + QUERY_TILE > bias.reach:
        table = F.pad(table, (_MARGIN, _MARGIN), "replicate")
    return {"table": table.contiguous(), "gate": gate.contiguous(), "span": table.shape[1] // 2}


@triton.jit
def middle(table: tl.tensor, line: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """Where offset zero is, in one line of a `[lines, 2 * reach + 1]` tensor."""
    return table + line.to(tl.int64) * (2 * reach + 1) + reach


@triton.jit
def unscaled(gates: tl.tensor, base_2_scale: tl.tensor) -> tl.tensor:
    """Gates for scores that are yet to be scaled. The bias then costs each score one multiply-add."""
    return gates * (_LOG2_E / base_2_scale)


@triton.jit
def biased(scores: tl.tensor, gates: tl.tensor, table: tl.tensor, span: tl.tensor, corner: tl.tensor) -> tl.tensor:
    """A tile of queries by keys with its bias, unless `table` is None."""
    if table is not None:
        scores = tl.fma(gates, entries(table, span, corner, scores.shape[0], scores.shape[1], False), scores)
    return scores


@triton.jit
def entries(
    table: tl.tensor,
    span: tl.tensor,
    corner: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """The table's entries for a tile of queries by keys or, with `BY_KEY`, of keys by queries."""
    query, key = tl.arange(0, QUERIES), tl.arange(0, KEYS)
    # The offsets are `shared + own`. On the tensor cores a thread has rows and columns that are 8 apart, so `own` is
    # known when compiling, and the compiler sees which reads are the same: a thread makes 18 for 32 scores.
    if BY_KEY:
        query, key = query[None, :], key[:, None]
        shared, own = (key & ~8) - (query & 7), (key & 8) - (query & ~7)
    else:
        query, key = query[:, None], key[None, :]
        shared, own = (key & 7) - (query & ~8), (key & ~7) - (query & 8)
    # A tile that would leave the table moves back into its margin, where it finds the same values.
    return _read(table + tl.minimum(tl.maximum(corner, -span + (QUERIES - 1)), span - (KEYS - 1)) + shared + own)


@triton.jit
def _read(at: tl.tensor) -> tl.tensor:
    """`tl.load` would fetch a whole tile, and pass it through shared memory to the threads that hold its scores.

    As a pure function, each thread reads for itself, from L1, and only once for each diagonal that it has scores on.
    """
    if _INTERPRETED:
        return tl.load(at)
    else:
        return tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [at], tl.float32, is_pure=True, pack=1)


@triton.jit
def sum_diagonals(
    d_table: tl.tensor, reach: tl.tensor, corner: tl.tensor, before: tl.tensor, tile: tl.tensor, ends: tl.tuple
) -> tl.tuple:
    """Sum the diagonals that start in the tile `before` and end in `tile`, both queries by keys.

    The tiles are stacks of squares, each with its own line of `d_table`, so every entry is written once. Diagonals that
    the clamp sends to the table's two `ends` are added to those, which are returned.
    """
    QUERIES: tl.constexpr = tile.shape[0]
    KEYS: tl.constexpr = tile.shape[1]
    down, across = tl.arange(0, QUERIES)[:, None] % KEYS, tl.arange(0, KEYS)[None, :]
    # Turning each row by its place in the square makes columns of the diagonals.
    turned = tl.gather(tl.where(across < down, tile, before), (across + down) % KEYS, 1)
    sums = tl.sum(tl.reshape(turned, (QUERIES // KEYS, KEYS, KEYS)), 1)
    square = tl.arange(0, QUERIES // KEYS)[:, None]
    offsets = corner - (square + 1) * KEYS + across
    tl.store(d_table + square * (2 * reach + 1) + offsets, sums, tl.abs(offsets) < reach)
    return ends[0] + tl.where(offsets <= -reach, sums, 0.0), ends[1] + tl.where(offsets >= reach, sums, 0.0)


@triton.jit
def store_ends(d_table: tl.tensor, reach: tl.tensor, ends: tl.tuple) -> None:
    d_table += tl.arange(0, ends[0].shape[0]) * (2 * reach + 1)
    tl.store(d_table - reach, tl.sum(ends[0], 1))
    tl.store(d_table + reach, tl.sum(ends[1], 1))
