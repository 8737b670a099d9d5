"""samples = (samples - mean) / sqrt(variance + floor), with the statistics of each sample's own clip.

`SPLITS` programs share a clip and take its blocks in turn, so that one clip alone still spreads over the GPU.
`_sum_samples` leaves each program's sum and sum of squares, and `_standardize` pools them in a fixed order.
"""

import torch
import triton.language as tl

from ...packing import Audio
from ..backend import Gpu
from ..launch import Kernel
from . import plain

SPLITS = 32
TILES = {"SPLITS": SPLITS, "BLOCK": 1024, "num_warps": 4, "num_stages": 1}

_FLOOR = tl.constexpr(plain.VARIANCE_FLOOR)


def normalize_(gpu: Gpu, audio: Audio) -> None:
    grid = len(audio.lengths), SPLITS
    sums = audio.samples.new_empty(*grid, 2, dtype=torch.float64)
    for kernel in (_sum_samples, _standardize):
        kernel(gpu, grid, samples=audio.samples, spans=audio.table, sums=sums, **TILES)


@Kernel
def _sum_samples(
    samples: tl.tensor, spans: tl.tensor, sums: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    clip, split = tl.program_id(0), tl.program_id(1)
    samples += tl.load(spans + 2 * clip)
    length = tl.load(spans + 2 * clip + 1).to(tl.int32)
    total = tl.zeros((BLOCK,), tl.float64)
    squares = tl.zeros((BLOCK,), tl.float64)
    for first in range(split * BLOCK, length, SPLITS * BLOCK):
        at = first + tl.arange(0, BLOCK)
        x = tl.load(samples + at, at < length, other=0.0).to(tl.float64)
        total += x
        squares += x * x
    sums += (clip * SPLITS + split) * 2
    tl.store(sums, tl.sum(total))
    tl.store(sums + 1, tl.sum(squares))


@Kernel
def _standardize(
    samples: tl.tensor, spans: tl.tensor, sums: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    clip, split = tl.program_id(0), tl.program_id(1)
    samples += tl.load(spans + 2 * clip)
    length = tl.load(spans + 2 * clip + 1).to(tl.int32)
    sums += (clip * SPLITS + tl.arange(0, SPLITS)) * 2
    count = tl.maximum(length, 1).to(tl.float64)
    mean = tl.sum(tl.load(sums)) / count
    variance = tl.maximum(tl.sum(tl.load(sums + 1)) / count - mean * mean, 0.0)
    scale = 1.0 / tl.sqrt(variance + _FLOOR)
    for first in range(split * BLOCK, length, SPLITS * BLOCK):
        at = first + tl.arange(0, BLOCK)
        x = tl.load(samples + at, at < length, other=0.0).to(tl.float64)
        tl.store(samples + at, ((x - mean) * scale).to(tl.float32), at < length)
