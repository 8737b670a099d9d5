"""The cheapest path of each clip, in two launches. The logits are contiguous rows of tokens.

1. The loss's `frame_norms` finds each row's peak, its best token and the rest of its softmax.
2. `_align_sweep` takes a clip a program, with one place of the lattice a thread. A text wider than `BLOCK` is walked in
   strips, each of which leaves its last label's costs for the next. The program then follows the moves back from the
   end, and last reads off the probabilities on its path.

State `2 i` is the blank of place `i`, and `2 i + 1` its label. A move is how many states back a path came from: 0, 1
or 2. An int32 holds the moves of a place's two states on `_STEPS` frames.

A step costs its latency, so `_STEPS` frames' logits are loaded while the `_STEPS` before them are walked.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...packing import upload
from .. import align
from ..backend import Gpu
from ..ctc_loss.kernels import frame_norms
from ..ctc_loss.lattice import from_before, read_labels
from ..greedy.plain import PADDING
from ..launch import Kernel, cdiv

BLOCK = 256
MOST_STEPS = 1 << 15
"""Frames times strips, which is about 100 s of speech. Such a clip has 4 MB of moves."""

_STEPS = tl.constexpr(8)
_FIELDS = tl.constexpr(6)
_NEVER = tl.constexpr(1 << 60)
_PADDING, _PADDED = tl.constexpr(PADDING), tl.constexpr(align.PADDED)
_UNITS_PER_NAT, _MOST_NATS = tl.constexpr(float(align.UNITS_PER_NAT)), tl.constexpr(float(align.MOST_NATS))
_ON_PADDING = tl.constexpr(align.ON_PADDING)
_WILDCARD_ON_SPEECH, _WILDCARD_ON_BLANK = tl.constexpr(align.WILDCARD_ON_SPEECH), tl.constexpr(align.WILDCARD_ON_BLANK)


def suits(clips: align.Clips) -> np.ndarray:
    """One program walks all of a clip's lattice, where the CPU walks only a band of it. Past a size, the band wins."""
    return clips.frames * (clips.counts // BLOCK + 1) <= MOST_STEPS


def launch(gpu: Gpu, logits: Tensor, clips: align.Clips, labels: np.ndarray, blank: int) -> Tensor:
    """`[3, frames]` in int32: the fields of `Paths`, with the bits of the probabilities."""
    norms = frame_norms(gpu, logits)
    count, total = len(clips.frames), int(clips.frames.sum())
    words = (clips.frames // _STEPS.value + 1) * (clips.counts + 1)
    firsts, origins = clips.firsts + _FIELDS.value * count, clips.frames.cumsum() - clips.frames
    entries = np.stack([clips.rows, clips.frames, firsts, clips.counts, origins, words.cumsum() - words], 1)
    table = upload(np.concatenate([entries.ravel(), labels]), np.int64, logits.device)
    out = logits.new_empty(3, total, dtype=torch.int32)
    _align_sweep(
        gpu, (count,), logits=logits, norms=norms, table=table, edges=table.new_empty(total + count, 2),
        moves=out.new_empty(int(words.sum())), out=out, total=total, blank=blank, TOKENS=logits.shape[1], BLOCK=BLOCK,
        num_warps=cdiv(BLOCK, 32), num_stages=1,
    )  # fmt: skip
    return out


@Kernel
def _align_sweep(
    logits: tl.tensor,
    norms: tl.tensor,
    table: tl.tensor,
    edges: tl.tensor,
    moves: tl.tensor,
    out: tl.tensor,
    total: tl.int32,
    blank: tl.int32,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    clip, lane = tl.program_id(0), tl.arange(0, BLOCK)
    entry = table + clip * _FIELDS
    row, frames, origin = tl.load(entry), tl.load(entry + 1).to(tl.int32), tl.load(entry + 4)
    labels, count = table + tl.load(entry + 2), tl.load(entry + 3).to(tl.int32)
    logits, norms, moves = logits + row * TOKENS, norms + row * 3, moves + tl.load(entry + 5)
    edges, out = edges + 2 * (origin + clip), out + origin

    for strip in range(0, count // BLOCK + 1):
        place = strip * BLOCK + lane
        token = read_labels(labels, count, place, False)
        skips = token != read_labels(labels, count, place - 1, False)
        on_label = tl.full((BLOCK,), _NEVER, tl.int64)
        on_blank = tl.where(place == 0, 0, on_label)
        source = logits, norms, edges + (strip + 1) % 2, frames, blank, token, strip

        # Frames past the end are padding. The first of them gathers both final states in the last blank.
        ahead = _fetch(source, 0, TOKENS)
        for first in range(0, frames + 1, _STEPS):
            # Using up one batch of loads before issuing the next keeps a wait for the old from waiting for the new.
            costs = ()  # type: tl.tuple
            for at in tl.static_range(_STEPS):
                costs += (_costs(ahead[at], token == TOKENS, blank),)
            ahead = _fetch(source, first + _STEPS, TOKENS)

            word = tl.zeros((BLOCK,), tl.int32)
            for at in tl.static_range(_STEPS):
                blank_cost, label_cost, edge = costs[at]
                outlet = edges + strip % 2 + 2 * (first + at)
                tl.store(outlet + 0 * lane, on_label, first + at <= tl.where(lane == BLOCK - 1, frames, -1))
                # On a tie a path stays where it is, or else comes from the blank.
                before = from_before(on_label, edge, BLOCK)
                crosses = before < on_blank
                other = tl.where(crosses & skips, before, on_blank)
                enters = other < on_label
                move = crosses.to(tl.int32) | tl.where(enters, tl.where(crosses & skips, 2 << 2, 1 << 2), 0)
                word |= move << 4 * at
                on_blank = tl.where(crosses, before, on_blank) + blank_cost
                on_label = tl.where(enters, other, on_label) + label_cost
            tl.store(moves + first // _STEPS * (count + 1) + place, word, place <= count)
        tl.debug_barrier()  # Every thread reads next what others stored.

    state = 2 * count
    for step in range(0, frames):
        after = frames - step
        packed = tl.load(moves + after // _STEPS * (count + 1) + (state >> 1))
        state -= packed >> (after % _STEPS * 4 + (state & 1) * 2) & 3
        tl.store(out + after - 1, tl.where((state & 1) != 0, state >> 1, -1))
    tl.debug_barrier()

    for first in range(0, frames, BLOCK):
        frame = first + lane
        real = frame < frames
        label = read_labels(labels, count, tl.load(out + frame, real, other=-1), False)
        peak, rest = tl.load(norms + 3 * frame, real, other=0.0), tl.load(norms + 3 * frame + 1, real, other=0.0)
        best = tl.load(norms + 3 * frame + 2, real, other=0.0).to(tl.int32)
        at_token = logits + frame.to(tl.int64) * TOKENS + tl.where(label == TOKENS, best, label)
        logit = tl.load(at_token, label >= 0, other=-float("inf")).to(tl.float32)
        heard = tl.where(rest >= 0, tl.where(peak == _PADDING, _PADDED, best), TOKENS)
        tl.store(out + total + frame, heard, real)
        tl.store(out + total + total + frame, (tl.exp(logit - peak) / (1 + rest)).to(tl.int32, bitcast=True), real)


@triton.jit
def _fetch(source: tl.tuple, first: tl.tensor, TOKENS: tl.constexpr) -> tuple:
    """For each of `_STEPS` frames: the blank's logit, the labels', the peak, the best token, and the strip's edge."""
    logits, norms, inlet, frames, blank, token, strip = source
    label_frames = tl.where((token >= 0) & (token < TOKENS), frames, 0)
    logits += tl.cast(first, tl.int64) * TOKENS
    norms, inlet = norms + 3 * first, inlet + 2 * first
    loaded = ()  # type: tl.tuple
    for at in tl.static_range(_STEPS):
        frame = first + at
        blank_logit = tl.load(logits + blank + at * TOKENS, frame < frames, other=0.0)
        label_logit = tl.load(logits + token + at * TOKENS, frame < label_frames, other=-float("inf"))
        peak = tl.load(norms + 3 * at, frame < frames, other=_PADDING)
        best = tl.load(norms + 3 * at + 2, frame < frames, other=0.0)
        edge = tl.load(inlet + 2 * at, (strip > 0) & (frame <= frames), other=_NEVER)
        loaded += ((blank_logit, label_logit, peak, best, edge),)
    return loaded


@triton.jit
def _costs(loaded: tl.tuple, wild: tl.tensor, blank: tl.tensor) -> tuple[tl.tensor, ...]:
    """A frame's cost for the blank and for each label, and the edge as it was."""
    blank_logit, label_logit, peak, best, edge = loaded
    wildcard = tl.where(best == blank, _WILDCARD_ON_BLANK, _WILDCARD_ON_SPEECH)
    label = tl.where(wild, wildcard, _units(peak - label_logit.to(tl.float32)))
    padded = peak == _PADDING
    return tl.where(padded, 0, _units(peak - blank_logit.to(tl.float32))), tl.where(padded, _ON_PADDING, label), edge


@triton.jit
def _units(nats: tl.tensor) -> tl.tensor:
    return (tl.minimum(nats, _MOST_NATS) * _UNITS_PER_NAT).to(tl.int32)
