"""Blocks of frames of one head, as attention's forward and backward kernels hold them.

Tiles are powers of two, so a head of 80 is a main part of 64 and a tail of 16, and a head of 120 is masked to 128.
Blocks are pairs of those two parts. Without a tail the second is never used, and compiles to nothing.
"""

import triton
import triton.language as tl

from ...packing import QUERY_TILE

_TILE = tl.constexpr(QUERY_TILE)
_SAMPLES = tl.constexpr(16)


@triton.jit
def assignment(tiles: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's first row and its head, then its clip's start, end and number of keys."""
    PER_TILE: tl.constexpr = _TILE // ROWS
    program = tl.program_id(0)
    tiles += program // (PER_TILE * HEADS) * 4
    row = tl.load(tiles) + program % PER_TILE * ROWS
    end = tl.load(tiles + 1)
    return row, program // PER_TILE % HEADS, tl.load(tiles + 2), end, tl.load(tiles + 3)


@triton.jit
def pairwise(a: tl.tuple, b: tl.tuple, TAIL: tl.constexpr) -> tl.tensor:
    """`a @ b.T` of two blocks."""
    products = _dot(a[0], tl.trans(b[0]), None)
    if TAIL:
        products = _dot(a[1], tl.trans(b[1]), products)
    return products


@triton.jit
def accumulate(total: tl.tuple, weights: tl.tensor, block: tl.tuple, TAIL: tl.constexpr) -> tl.tuple:
    """`total + weights @ block`"""
    weights = weights.to(block[0].dtype)
    main, tail = total
    main = _dot(weights, block[0], main)
    if TAIL:
        tail = _dot(weights, block[1], tail)
    return main, tail


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    # SDPA does not follow the TF32 switch either.
    PRECISION: tl.constexpr = "tf32x3" if a.dtype == tl.float32 else "ieee"
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def zeros(like: tl.tuple) -> tl.tuple:
    return tl.zeros(like[0].shape, tl.float32), tl.zeros(like[1].shape, tl.float32)


@triton.jit
def centre_of(
    key: tl.tensor, keys: tl.tensor, STRIDE: tl.constexpr, HEAD: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr
) -> tl.tuple:
    """An offset that a clip's keys share, for `centred`.

    Softmax ignores it, but the tensor cores truncate what they add to a large sum, and float32 would show that. Per
    channel it is the point nearest zero in the range of some evenly spaced keys. That is zero for ordinary keys, and
    an outlier cannot enlarge it.
    """
    sampled = key + tl.arange(0, _SAMPLES)[:, None].to(tl.int64) * keys // _SAMPLES * STRIDE
    main = _nearest_zero(sampled, keys, HEAD, 0, MAIN)
    if TAIL:
        return main, _nearest_zero(sampled, keys, HEAD, MAIN, TAIL)
    else:
        return main, main


@triton.jit
def _nearest_zero(
    sampled: tl.tensor, keys: tl.tensor, HEAD: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    across = FIRST + tl.arange(0, WIDTH)[None, :]
    samples = tl.load(sampled + across, across < tl.where(keys > 0, HEAD, 0), other=0.0).to(tl.float32)
    return tl.minimum(tl.maximum(tl.min(samples, 0), 0.0), tl.max(samples, 0))[None, :]


@triton.jit
def centred(k: tl.tuple, centre: tl.tuple) -> tl.tuple:
    """In half precision the difference would be rounded, so those keys stay, and `centre` compiles to nothing."""
    if k[0].dtype == tl.float32:
        return k[0] - centre[0], k[1] - centre[1]
    else:
        return k


@triton.jit
def store(
    result: tl.tensor,
    block: tl.tuple,
    factor: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Write the first `rows` of `block * factor`."""
    ROWS: tl.constexpr = block[0].shape[0]
    MAIN: tl.constexpr = block[0].shape[1]
    at, inside = _block(rows, STRIDE, HEAD, ROWS, 0, MAIN)
    tl.store(result + at, block[0] * factor, inside)
    if TAIL:
        at_tail, inside_tail = _block(rows, STRIDE, HEAD, ROWS, MAIN, TAIL)
        tl.store(result + at_tail, block[1] * factor, inside_tail)


@triton.jit
def load(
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
