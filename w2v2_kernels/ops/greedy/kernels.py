"""Greedy CTC decoding in three launches and one copy to the host.

A slot is a row of the logits, padded or packed, counted through the whole batch.

1. `_label_frames` gives each slot a label, its clip and best token, and that token's probability. It reads the logits
   once, with an online softmax over blocks of tokens. Blanks and padding get `_SILENT`. From here on the batch is one
   sequence, in which a run of equal labels is an output token and never crosses into another clip.
2. `_count_runs` counts the runs that open in each tile of `TILE` slots.
3. `_write_runs` numbers the runs by a prefix sum. A run's first slot writes its token and start, its last slot writes
   its end, and all raise its confidence, so a run may span any number of tiles.

The host cannot know the number of runs before the copy, so it copies room for the most there can be.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import locate
from . import plain

TILE = 1024
MAX_SLOTS = 2**31 - 2 * TILE

_PADDING = tl.constexpr(plain.PADDING)
_SILENT = tl.constexpr(-1)
# The result is `[1 + runs, _FIELDS]` in int32. Row 0 holds the number of runs and whether any length does not fit.
# The others hold a run's token, start, end and the bits of its confidence.
_FIELDS = tl.constexpr(4)


@functools.cache
def tiles(tokens: int) -> dict[str, int]:
    width = min(power_of_two(tokens, 16), 512)
    return {"BLOCK_M": 2048 // max(width, 32), "BLOCK_N": width, "num_warps": 4, "num_stages": 1}


def spans(
    gpu: Gpu, logits: Tensor, blank: int, *, most: int, lengths: Tensor | None = None, offsets: Tensor | None = None
) -> tuple[plain.Spans, bool]:
    """The runs of `logits`, and whether every length fits its row."""
    table = launch(gpu, logits, blank, most=most, lengths=lengths, offsets=offsets).cpu().numpy()
    count, misfit = table[0, :2]
    # Results outlive the call, and must not keep the whole table alive.
    tokens, starts, ends, bits = table[1 : 1 + count].T.copy()
    return plain.Spans(tokens, starts, ends, bits.view(np.float32)), not misfit


def launch(
    gpu: Gpu, logits: Tensor, blank: int, *, most: int, lengths: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor:
    """`logits` is `[rows, width, tokens]`: a clip in each row, or with `offsets` one row of packed clips."""
    rows, width, tokens = logits.shape
    slots = rows * width
    if slots > MAX_SLOTS:
        raise ValueError(f"{slots} frames are more than the {MAX_SLOTS} that one call can decode")
    # Strides that count whole frames fit 32 bits, and tell the compiler how each frame is aligned.
    if logits.stride(2) != 1 or logits.stride(0) % tokens or logits.stride(1) % tokens:
        logits = logits.contiguous()
    labels = logits.new_empty(slots, dtype=torch.int64)
    probabilities = logits.new_empty(slots, dtype=torch.float32)
    counts = logits.new_empty(cdiv(slots, TILE), dtype=torch.int32)
    out = logits.new_empty(1 + most, _FIELDS.value, dtype=torch.int32)

    settings = tiles(tokens)
    _label_frames(
        gpu, (cdiv(slots, settings["BLOCK_M"]),), logits=logits, lengths=lengths, offsets=offsets, labels=labels,
        probabilities=probabilities, slots=slots, width=width, clips=rows if offsets is None else len(offsets) - 1,
        row_stride=logits.stride(0) // tokens, frame_stride=logits.stride(1) // tokens, blank=blank, TOKENS=tokens,
        **settings,
    )  # fmt: skip
    shared = {
        "labels": labels,
        "counts": counts,
        "out": out,
        "slots": slots,
        "TILE": TILE,
        "num_warps": 4,
        "num_stages": 1,
    }
    _count_runs(gpu, counts.shape, most=most, **shared)
    _write_runs(gpu, counts.shape, probabilities=probabilities, lengths=lengths, clips=rows, width=width, **shared)
    return out


@Kernel
def _label_frames(
    logits: tl.tensor,
    lengths: tl.tensor,
    offsets: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    slots: tl.int32,
    width: tl.int32,
    clips: tl.int32,
    row_stride: tl.int32,
    frame_stride: tl.int32,
    blank: tl.int32,
    TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row, frame = slot // width, slot % width
    clip, real = row, slot < slots
    if lengths is not None:
        real &= frame < tl.load(lengths + row, real, other=0)
    if offsets is not None:
        clip, _ = locate(slot, offsets, clips, 0)
        real &= slot < tl.load(offsets + clips)
    logits += ((row.to(tl.int64) * row_stride + frame.to(tl.int64) * frame_stride) * TOKENS)[:, None]

    best = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    winner = tl.zeros((BLOCK_M,), tl.int32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    for first in range(0, TOKENS, BLOCK_N):
        token = first + tl.arange(0, BLOCK_N)[None, :]
        values = tl.load(logits + token, real[:, None] & (token < TOKENS), other=-float("inf")).to(tl.float32)
        peak = tl.maximum(best, tl.max(values, 1))
        winner = tl.where(peak > best, tl.min(tl.where(values == peak[:, None], token, TOKENS), 1), winner)
        # Until a finite logit turns up, subtracting the peak would give NaN.
        shift = tl.where(peak == -float("inf"), 0.0, peak)
        total = total * tl.exp(best - shift) + tl.sum(tl.exp(values - shift[:, None]), 1)
        best = peak

    sound = total > 0
    winner = tl.where(sound, tl.where(best == _PADDING, blank, winner), TOKENS)
    label = tl.where(real & (winner != blank), (clip.to(tl.int64) << 32) + winner, _SILENT)
    tl.store(labels + slot, label, slot < slots)
    tl.store(probabilities + slot, 1 / tl.where(sound, total, 1.0), slot < slots)


@Kernel
def _count_runs(
    labels: tl.tensor, counts: tl.tensor, out: tl.tensor, slots: tl.int32, most: tl.int32, TILE: tl.constexpr
) -> None:
    slot = tl.program_id(0) * TILE + tl.arange(0, TILE)
    label = _label(labels, slot, slots)
    opens = (label != _SILENT) & (label != _label(labels, slot - 1, slots))
    tl.store(counts + tl.program_id(0), tl.sum(opens.to(tl.int32)))
    # The confidences start at zero, which saves a launch to clear them.
    tl.store(out + (1 + slot.to(tl.int64)) * _FIELDS + 3, 0, slot < most)


@Kernel
def _write_runs(
    labels: tl.tensor,
    probabilities: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    slots: tl.int32,
    clips: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
) -> None:
    tile, lane = tl.program_id(0), tl.arange(0, TILE)
    earlier = 0
    for first in range(0, tile, TILE):
        earlier += tl.sum(tl.load(counts + first + lane, first + lane < tile, other=0))

    slot = tile * TILE + lane
    label = _label(labels, slot, slots)
    inside = label != _SILENT
    opens = inside & (label != _label(labels, slot - 1, slots))
    closes = inside & (label != _label(labels, slot + 1, slots))
    run = out + (earlier + tl.cumsum(opens.to(tl.int32))).to(tl.int64) * _FIELDS
    tl.store(run, label.to(tl.int32), opens)
    tl.store(run + 1, slot, opens)
    tl.store(run + 2, slot + 1, closes)
    # Positive floats order as their bits do, and a maximum is the same in any order.
    bits = tl.load(probabilities + slot, inside, other=0.0).to(tl.int32, bitcast=True)
    tl.atomic_max(run + 3, bits, inside, sem="relaxed")

    if tile == tl.num_programs(0) - 1:
        misfits = 0
        if lengths is not None:
            for first in range(0, clips, TILE):
                length = tl.load(lengths + first + lane, first + lane < clips, other=0)
                misfits += tl.sum(((length < 0) | (length > width)).to(tl.int32))
        tl.store(out, earlier + tl.load(counts + tile))
        tl.store(out + 1, misfits)


@triton.jit
def _label(labels: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return tl.load(labels + slot, (slot >= 0) & (slot < slots), other=_SILENT)
