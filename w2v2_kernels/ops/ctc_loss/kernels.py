"""loss = sum over frames of log(1 + rest) - log(sum over paths of the product of exp(logit - peak))

`peak` is the logit of a frame's best token, and `rest` the other tokens' sum of exp(logit - peak), which is kept apart
from the 1 because a trained model makes it tiny. The logits are contiguous rows of tokens.

1. `_ctc_norms` finds each row's peak, rest and best token, which are all that is kept of the softmax.
2. `_ctc_sweep` walks the lattice, one program per clip and direction, with one place a thread. Alpha and beta run side
   by side, and beta only for a gradient. A transcript wider than the widest block is walked in strips, each of which
   leaves its last label's values for the next.

A probability is two float32s, `mass * 2**power` with a whole power, carried as one int64. Every state is thus rescaled
by itself. Its relative error does not grow with its logarithm, as it would in log space, and a step takes no logarithm.

A step costs its latency, so `STEPS` frames' logits are loaded while the `STEPS` before them are walked.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..launch import Kernel, cdiv, power_of_two
from .labels import Targets
from .lattice import clip_table, from_before, read_clip, read_labels

BLOCKS = {128: 8, 256: 8, 512: 4}
"""The places walked at once, with the `STEPS` that then fit in registers. Label lengths select nothing else."""

# The power of what is impossible. It is finite, so that differences of powers are never NaN.
_NEVER = tl.constexpr(-(2.0**100))
# `pack(1, _NEVER)`
_NOTHING = tl.constexpr(-0x0E800000 << 32 | 0x3F800000)


class Trace(NamedTuple):
    """What the sweep leaves for the gradient.

    Attributes:
        norms: `[rows, 3]`, each row's peak, rest and best token.
        cells: For each clip `[frames, 4, places]`: alpha of the blanks and the labels, then beta of both. Beta has its
            places backwards, and leaves out its own frame's probability.
        powers: The power of each clip's sum over paths. It is -inf where the loss is inf, and NaN where that is NaN.
    """

    table: Tensor
    norms: Tensor
    cells: Tensor | None
    powers: Tensor | None


def forward(
    gpu: Gpu,
    logits: Tensor,
    frames: tuple[int, ...],
    targets: Targets,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    *,
    keep: bool,
) -> tuple[Tensor, Trace, int]:
    """The loss, the trace, which is whole only with `keep`, and the longest span."""
    clips, tokens = len(frames), logits.shape[-1]
    norms = frame_norms(gpu, logits)
    table, places, span = clip_table(logits, frames, targets)
    widest = int(targets.counts.max()) + 1
    block = next((size for size in BLOCKS if size >= widest), max(BLOCKS))
    losses = norms.new_empty(clips)
    cells = table.new_empty(4 * places) if keep else None
    powers = norms.new_empty(clips) if keep else None
    # For each row and direction, the last label of the strip before and of this one.
    edges = table.new_empty(len(norms), 2, 2) if block == max(BLOCKS) else None
    _ctc_sweep(
        gpu, (clips, 1 + keep), logits=logits, norms=norms, table=table, edges=edges, cells=cells, powers=powers,
        losses=losses, blank=blank, mean=int(reduction == "mean"), zero_infinity=int(zero_infinity), TOKENS=tokens,
        BLOCK=block, STEPS=BLOCKS[block], num_warps=cdiv(block, 32), num_stages=1,
    )  # fmt: skip
    return losses if reduction == "none" else losses.sum(), Trace(table, norms, cells, powers), span


def frame_norms(gpu: Gpu, logits: Tensor) -> Tensor:
    """`[rows, 3]`: each row's peak, rest and best token. The rest is NaN where a row has no probabilities."""
    tokens = logits.shape[-1]
    rows = logits.numel() // tokens
    norms = logits.new_empty(rows, 3, dtype=torch.float32)
    width = min(power_of_two(tokens, 16), 1024)
    _ctc_norms(
        gpu, (cdiv(rows, 2048 // width),), logits=logits, norms=norms, rows=rows, TOKENS=tokens, BLOCK_M=2048 // width,
        BLOCK_N=width, num_warps=4, num_stages=1,
    )  # fmt: skip
    return norms


@Kernel
def _ctc_norms(
    logits: tl.tensor,
    norms: tl.tensor,
    rows: tl.int32,
    TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    logits += row[:, None] * TOKENS
    peak, best = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.zeros((BLOCK_M,), tl.int32)
    for first in range(0, TOKENS, BLOCK_N):
        token = first + tl.arange(0, BLOCK_N)[None, :]
        values = tl.load(logits + token, (row < rows)[:, None] & (token < TOKENS), other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values, 1))
        best = tl.where(higher > peak, tl.min(tl.where(values == higher[:, None], token, TOKENS), 1), best)
        peak = higher
    rest = tl.where(tl.abs(peak) < float("inf"), 0.0, float("nan"))
    for first in range(0, TOKENS, BLOCK_N):
        token = first + tl.arange(0, BLOCK_N)[None, :]
        values = tl.load(logits + token, (row < rows)[:, None] & (token < TOKENS), other=-float("inf")).to(tl.float32)
        rest += tl.sum(tl.where(token == best[:, None], 0.0, tl.exp(values - peak[:, None])), 1)
    tl.store(norms + 3 * row, peak, row < rows)
    tl.store(norms + 3 * row + 1, rest, row < rows)
    tl.store(norms + 3 * row + 2, best.to(tl.float32), row < rows)


@Kernel
def _ctc_sweep(
    logits: tl.tensor,
    norms: tl.tensor,
    table: tl.tensor,
    edges: tl.tensor,
    cells: tl.tensor,
    powers: tl.tensor,
    losses: tl.tensor,
    blank: tl.int32,
    mean: tl.int32,
    zero_infinity: tl.int32,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    clip, direction = tl.program_id(0), tl.program_id(1)
    start, frames, _, labels, count, cell = read_clip(table, clip)
    reverse, lane, places = direction == 1, tl.arange(0, BLOCK), count + 1
    origin, onward = tl.where(reverse, frames - 1, 0).to(tl.int64), (1 - 2 * direction).to(tl.int64)
    source = logits + (start + origin) * TOKENS, norms + (start + origin) * 3, onward, frames, blank

    blank_mass, blank_power = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for strip in range(0, count // BLOCK + 1):
        place = strip * BLOCK + lane
        token = read_labels(labels, count, place, reverse)
        skips = token != read_labels(labels, count, place - 1, reverse)
        blank_mass, blank_power = tl.full((BLOCK,), 1.0, tl.float32), tl.where(place == 0, 0.0, _NEVER)
        label_mass, label_power = tl.full((BLOCK,), 1.0, tl.float32), tl.full((BLOCK,), _NEVER, tl.float32)
        inlet = edges
        if edges is not None:
            inlet = edges + 4 * start + 2 * direction + (strip + 1) % 2
            outlet = edges + 4 * start + 2 * direction + strip % 2
        if cells is not None:
            out = cells + 4 * cell + (4 * origin + 2 * direction) * places + place

        # Frames past the end are certain blanks. The first of them gathers both final states in the last blank.
        ahead = _fetch(source, token, inlet, strip, 0, TOKENS, STEPS)
        for first in range(0, frames + 1, STEPS):
            # Using up one batch of loads before issuing the next keeps a wait for the old from waiting for the new.
            gaps = ()  # type: tl.tuple
            for at in tl.static_range(STEPS):
                blank_logit, label_logit, peak, edge = ahead[at]
                gaps += ((blank_logit.to(tl.float32) - peak, label_logit.to(tl.float32) - peak, edge),)
            ahead = _fetch(source, token, inlet, strip, first + STEPS, TOKENS, STEPS)

            for at in tl.static_range(STEPS):
                blank_gap, label_gap, edge = gaps[at]
                before_mass, before_power = unpack(from_before(pack(label_mass, label_power), edge, BLOCK))
                to_blank = _add(blank_mass, blank_power, before_mass, before_power)
                via_mass = tl.where(skips, to_blank[0], blank_mass)
                via_power = tl.where(skips, to_blank[1], blank_power)
                to_label = _add(label_mass, label_power, via_mass, via_power)
                blank_mass, blank_power = _times_exp(to_blank[0], to_blank[1], blank_gap)
                label_mass, label_power = _times_exp(to_label[0], to_label[1], label_gap)

                step, label = first + at, pack(label_mass, label_power)
                if edges is not None:
                    tl.store(outlet + 4 * step + 0 * lane, label, step < tl.where(lane == BLOCK - 1, frames, 0))
                if cells is not None:
                    kept = tl.where(reverse, pack(to_blank[0], to_blank[1]), pack(blank_mass, blank_power))
                    tl.store(out, kept, step < tl.where(place <= count, frames, 0))
                    kept = tl.where(reverse, pack(to_label[0], to_label[1]), label)
                    tl.store(out + places, kept, step < tl.where(place < count, frames, 0))
                    out += 4 * onward * places
            # A step changes a mass at most threefold, so this is often enough.
            blank_mass, blank_power = _rescale(blank_mass, blank_power)
            label_mass, label_power = _rescale(label_mass, label_power)
        if edges is not None:
            tl.debug_barrier()  # Every thread reads next what the last one stored.

    if direction == 0:
        logs = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, frames, BLOCK):
            rest = tl.load(norms + 3 * (start + first + lane) + 1, first + lane < frames, other=0.0)
            # The second term puts back what 1 + rest rounds away.
            logs += tl.log(1 + rest) + (rest - (1 + rest - 1)) / (1 + rest)
        last = lane == count % BLOCK
        mass, power = tl.sum(tl.where(last, blank_mass, 0.0)), tl.sum(tl.where(last, blank_power, 0.0))
        paths = (power.to(tl.float64) + tl.log2(mass)) * 0.6931471805599453
        loss = tl.sum(logs.to(tl.float64)) - tl.where(power > _NEVER, paths, -float("inf"))
        if powers is not None:
            tl.store(powers + clip, tl.where(loss < float("inf"), power, -loss))
        loss = tl.where((loss == float("inf")) & (zero_infinity != 0), 0.0, loss)
        tl.store(losses + clip, loss / divisor(mean, count, tl.num_programs(0)))


@triton.jit
def _fetch(
    source: tl.tuple,
    token: tl.tensor,
    inlet: tl.tensor,
    strip: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
    STEPS: tl.constexpr,
) -> tuple:
    """For each of `STEPS` steps: the blank's logit, the labels', the peak, and the label before the strip."""
    logits, norms, onward, frames, blank = source
    loaded = ()  # type: tl.tuple
    for at in tl.static_range(STEPS):
        step = first + at
        row = logits + step * onward * TOKENS
        blank_logit = tl.load(row + blank, step < frames, other=0.0)
        label_logit = tl.load(row + token, step < tl.where(token >= 0, frames, 0), other=-float("inf"))
        peak = tl.load(norms + step * onward * 3, step < frames, other=0.0)
        if inlet is None:
            edge = tl.full((), _NOTHING, tl.int64)
        else:
            edge = tl.load(inlet + 4 * (step - 1), (strip > 0) & (step > 0) & (step <= frames), other=_NOTHING)
        loaded += ((blank_logit, label_logit, peak, edge),)
    return loaded


@triton.jit
def divisor(mean: tl.tensor, count: tl.tensor, clips: tl.tensor) -> tl.tensor:
    """What the reduction divides a clip's loss by."""
    return tl.where(mean != 0, tl.maximum(count, 1).to(tl.float32) * clips, 1.0)


@triton.jit
def pack(mass: tl.tensor, power: tl.tensor) -> tl.tensor:
    return power.to(tl.int32, bitcast=True).to(tl.int64) << 32 | mass.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def unpack(packed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return packed.to(tl.int32).to(tl.float32, bitcast=True), (packed >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _add(mass: tl.tensor, power: tl.tensor, other_mass: tl.tensor, other_power: tl.tensor) -> tuple[tl.tensor, ...]:
    top = tl.maximum(power, other_power)
    return mass * tl.exp2(power - top) + other_mass * tl.exp2(other_power - top), top


@triton.jit
def _times_exp(mass: tl.tensor, power: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = tl.maximum(gap * 1.4426950408889634, _NEVER)
    whole = tl.ceil(bits)
    return mass * tl.exp2(bits - whole), power + whole


@triton.jit
def _rescale(mass: tl.tensor, power: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same probability, with a mass from 1 to 2."""
    bits = mass.to(tl.int32, bitcast=True)
    return (bits & 0x7FFFFF | 0x3F800000).to(tl.float32, bitcast=True), power + ((bits >> 23) - 127).to(tl.float32)
