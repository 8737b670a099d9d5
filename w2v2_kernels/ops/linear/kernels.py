"""out[part] = gelu(x @ weight[part].T + bias[part]), for one part or three.

x is `[rows, K]` with any row stride. Rows may overlap, which makes this a strided convolution too. Each weight is
`[N, K]`, read in place, and out is `[parts, rows, N]`, or `[rows, N]` for one part.

The second grid axis is the part. Along the first, programs take `BLOCK_M x BLOCK_N` tiles in turn, columns fastest, so
that x is read from memory once while the weights stay in L2. Large products on Hopper are persistent and move tiles by
TMA; the others launch a program per tile and use pointers, which costs the host less.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..backend import Gpu
from ..launch import Kernel, cdiv, keywords
from ..primitives import dot, gelu


class Tiles(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    TMA: bool = False
    SPLIT: int = 1
    """Pieces in which a tile is stored. Smaller pieces leave more shared memory for the pipeline."""
    RESIDENT: int = 0
    """Persistent programs per multiprocessor. With 0 there is a program per tile."""

    def covering(self, rows: int, columns: int) -> int:
        return cdiv(rows, self.BLOCK_M) * cdiv(columns, self.BLOCK_N)


@functools.cache
def tiles(gpu: Gpu, precision: str) -> tuple[Tiles, Tiles]:
    """Settings for products too small to fill the GPU, and for the rest."""
    if precision != "ieee":
        return Tiles(64, 64, 32, 4, 3), Tiles(128, 128 if gpu.hopper else 64, 32, 8, 3)
    if gpu.hopper:
        # Two programs to a multiprocessor, so that one multiplies while the other is in its epilogue.
        return Tiles(64, 128, 64, 4, 5), Tiles(128, 128, 64, 4, 3, TMA=True, SPLIT=2, RESIDENT=2)
    return Tiles(64, 64, 64, 4, 4), Tiles(128, 128, 32, 4, 4)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.ready: set[tuple] = set()


_thread = _PerThread()


def product(
    gpu: Gpu, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], *, gelu: bool, precision: str
) -> Tensor:
    (rows, k), n, parts, bias = x.shape, weights[0].shape[0], len(weights), biases[0]
    stride = x.stride(0) or k  # A single row may have any stride.
    out = x.new_empty(rows, n) if parts == 1 else x.new_empty(parts, rows, n)

    def launch(settings: Tiles, programs: int) -> None:
        operands: list[Any] = [x, out, *weights, None, None]
        if settings.TMA:
            height, width, depth = settings[:3]
            operands[: 2 + parts] = (
                TensorDescriptor(x, [_rows_apart(x, stride), min(k, stride)], [stride, 1], [height, depth]),
                TensorDescriptor(out, [parts, rows, n], [rows * n, n, 1], [1, height, width // settings.SPLIT]),
                *(TensorDescriptor(weight, [n, k], [k, 1], [width, depth]) for weight in weights),
            )
        if settings.RESIDENT:
            programs = min(programs, max(1, settings.RESIDENT * gpu.multiprocessors // parts))
        vectors = (None,) * 3 if bias is None else (*map(Tensor.contiguous, biases), None, None)  # type: ignore[arg-type]
        _product(
            gpu, (programs, parts), x=operands[0], out=operands[1], rows=rows,
            weight=operands[2], weight_1=operands[3], weight_2=operands[4],
            bias=vectors[0], bias_1=vectors[1], bias_2=vectors[2],
            N=n, K=k, X_STRIDE=stride, GELU=gelu, PRECISION=precision, **keywords(settings),
        )  # fmt: skip

    small, large = tiles(gpu, precision)
    variant = gpu, x.dtype, bias is None or bias.dtype, k, n, stride, parts, gelu, precision
    if variant not in _thread.ready:
        # Empty launches compile both sizes now, so that no later batch has to wait for that. The first also gives this
        # thread its CUDA context, which Triton 3.6 does not do before it asks the driver for a TMA descriptor.
        launch(small, 0)
        launch(_fitted(large, x, stride, weights) or small, 0)
        _thread.ready.add(variant)
    fills = 2 * parts * large.covering(rows, n) >= gpu.multiprocessors
    chosen = (fills and _fitted(large, x, stride, weights)) or small
    launch(chosen, chosen.covering(rows, n))
    return out


def _fitted(large: Tiles, x: Tensor, stride: int, weights: Sequence[Tensor]) -> Tiles | None:
    """As much of `large` as these operands allow."""
    n, k = weights[0].shape
    # TMA and wide loads need every row to start on 16 bytes.
    if (k | n | stride) % 8 or any(operand.data_ptr() % 16 for operand in (x, *weights)):
        return None
    if large.TMA and k > stride and ((k | stride) % large.BLOCK_K or _room(x) < _rows_apart(x, stride) * stride):
        return large._replace(TMA=False, SPLIT=1, RESIDENT=0)
    return large


def _rows_apart(x: Tensor, stride: int) -> int:
    """TMA's rows may not overlap. It sees x cut at the stride, and a longer row of ours goes on in its next one."""
    rows, k = x.shape
    return rows + (k - 1) // stride


def _room(x: Tensor) -> int:
    """Elements from the start of `x` to the end of its storage."""
    return x.untyped_storage().nbytes() // x.element_size() - int(x.storage_offset())


@Kernel
def _product(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    weight_1: tl.tensor,
    weight_2: tl.tensor,
    bias: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    rows: tl.int32,
    N: tl.constexpr,
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GELU: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    part = tl.program_id(1)
    weight = _pick(part, weight, weight_1, weight_2)
    if bias is not None:
        bias = _pick(part, bias, bias_1, bias_2)
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program, programs = tl.program_id(0), tl.num_programs(0)

    # Flattened, the loads of the next tile run under this one's epilogue, provided that it has a counter of its own.
    done = program - programs
    for tile in tl.range(program, tl.cdiv(rows, BLOCK_M) * ACROSS, programs, flatten=RESIDENT > 0):
        row, column = tile // ACROSS * BLOCK_M, tile % ACROSS * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            a = _load(x, row, k, rows, K, X_STRIDE, BLOCK_M, BLOCK_K, TMA)
            b = _load(weight, column, k, N, K, K, BLOCK_N, BLOCK_K, TMA)
            total = dot(a, b.T, total, PRECISION)
        done += programs
        _finish(total, bias, out, part, done // ACROSS * BLOCK_M, done % ACROSS * BLOCK_N, rows, N, GELU, TMA, SPLIT)


@triton.jit
def _pick(part: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    if second is not None:
        if part == 1:
            first = second
        elif part == 2:
            first = third
    return first


@triton.jit
def _load(
    matrix: tl.tensor,
    row: tl.tensor,
    k: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        return matrix.load([row + k // STRIDE, k % STRIDE] if K > STRIDE else [row, k])
    else:
        # Rows past the end repeat the last one, which saves a mask. Their results are not stored.
        down = tl.minimum(tl.arange(0, BLOCK_ROWS), rows - 1 - row)[:, None]
        across = tl.arange(0, BLOCK_K)[None, :]
        pointers = matrix + tl.cast(row, tl.int64) * STRIDE + k + (down * STRIDE + across)
        if K % BLOCK_K == 0:
            return tl.load(pointers)
        else:
            return tl.load(pointers, k + across < K, other=0.0)


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    part: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    GELU: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    if SPLIT > 1:
        left, right = total.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        _finish(left, bias, out, part, row, column, rows, N, GELU, TMA, SPLIT // 2)
        _finish(right, bias, out, part, row, column + WIDTH // 2, rows, N, GELU, TMA, SPLIT // 2)
    else:
        dtype: tl.constexpr = out.dtype if TMA else out.dtype.element_ty
        columns = column + tl.arange(0, WIDTH)
        if bias is not None:
            total += tl.load(bias + columns, columns < N, other=0.0).to(tl.float32)[None, :]
        if GELU:
            total = gelu(total, dtype)
        if TMA:
            out.store([part, row, column], total.to(dtype).reshape(1, HEIGHT, WIDTH))
        else:
            down = tl.arange(0, HEIGHT)[:, None]
            out += (part.to(tl.int64) * rows + row) * N
            tl.store(out + (down * N + columns[None, :]), total, (row + down < rows) & (columns < N)[None, :])
