"""The lattice of a clip's frames and labels, whatever is summed or maximised over its paths.

A clip of L labels has L + 1 places. Place i has two states: the blank before label i, and label i, which the last place
lacks. From one frame to the next a path stays where it is, or moves

- to a blank from the label of the place before,
- to a label from its own blank, or from the label before if that is another token.

So a step needs one value from one neighbour. Read backwards, frames and labels both, it is the same kind of lattice.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from ...packing import upload
from .labels import Targets

_FIELDS = tl.constexpr(6)


def clip_table(logits: Tensor, frames: tuple[int, ...], targets: Targets) -> tuple[Tensor, int, int]:
    """The table that `read_clip` reads, the number of places on all frames, and the longest span.

    A clip's span is its rows of the contiguous `logits` with the padding, or the spare rows, that follow them.
    """
    spans = [logits.shape[1]] * len(frames) if logits.dim() == 3 else [*frames[:-1], len(logits) - sum(frames[:-1])]
    entries: list[int] = []
    row, label, cell = 0, _FIELDS.value * len(frames), 0
    for length, span, count in zip(frames, spans, targets.counts.tolist(), strict=True):
        entries += row, length, span, label, count, cell
        row, label, cell = row + span, label + count, cell + length * (count + 1)
    return upload(np.concatenate([entries, targets.labels]), np.int64, logits.device), cell, max(spans)


@triton.jit
def read_clip(table: tl.tensor, clip: tl.tensor) -> tuple[tl.tensor, ...]:
    """A clip's first row, frames, span, labels and their count, and the places on all frames of the clips before."""
    entry = table + clip * _FIELDS
    frames, span, count = tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32), tl.load(entry + 4)
    return tl.load(entry), frames, span, table + tl.load(entry + 3), count.to(tl.int32), tl.load(entry + 5)


@triton.jit
def read_labels(labels: tl.tensor, count: tl.tensor, place: tl.tensor, reverse: tl.tensor) -> tl.tensor:
    """The token at each place, or -1 where there is none."""
    at = tl.where(reverse, count - 1 - place, place)
    return tl.load(labels + at, (place >= 0) & (place < count), other=-1).to(tl.int32)


@triton.jit
def from_before(values: tl.tensor, edge: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Each place's neighbour's value. The block's first place gets `edge`."""
    lane = tl.arange(0, BLOCK)
    return tl.where(lane == 0, edge, tl.gather(values, tl.maximum(lane - 1, 0), 0))
