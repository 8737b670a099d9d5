"""Greedy CTC decoding: each frame's best token, with repeats merged and blanks dropped."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...packing import Layout, Lengths
from .. import backend
from ..logits import NonFiniteLogits, check_logits, frame_counts
from . import plain

_INTEGERS = (torch.int16, torch.int32, torch.int64)


class Runs(NamedTuple):
    """The runs of equal best tokens, blanks apart, of every clip end to end. The arrays are on the host.

    Attributes:
        offsets: `[clips + 1]`, the index of each clip's first run, then the number of runs.
        starts: The first frame of each run, counted from the start of its clip.
        ends: One past its last frame.
        confidences: The highest probability that its token reaches on those frames.
    """

    offsets: np.ndarray
    tokens: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    confidences: np.ndarray


def greedy(logits: Tensor, lengths: Lengths | Layout | None = None, blank: int = 0) -> Runs:
    """Decode `[clips, frames, tokens]` logits with their `lengths`, or `[frames, tokens]` with their layout.

    Ties go to the first token. A frame whose best logit is -100 counts as blank, since `Trainer` pads with that.
    """
    check_logits(logits, lengths, blank)
    logits = logits.detach()
    gpu = backend.choose(logits)
    found, origins = (
        _packed(gpu, logits, lengths, blank) if isinstance(lengths, Layout) else _padded(gpu, logits, lengths, blank)
    )

    offsets = found.starts.searchsorted(origins)
    origin = origins[:-1].repeat(offsets[1:] - offsets[:-1])
    runs = Runs(offsets, found.tokens, found.starts - origin, found.ends - origin, found.confidences)
    if (broken := (runs.tokens == logits.shape[-1]).nonzero()[0]).size:
        raise NonFiniteLogits(int(offsets.searchsorted(broken[0], side="right")) - 1, int(runs.starts[broken[0]]))
    return runs


def _packed(gpu: backend.Gpu | str, logits: Tensor, layout: Layout, blank: int) -> tuple[plain.Spans, np.ndarray]:
    """The spans, and the row at which each clip starts followed by the end of the last."""
    layout.check(logits)
    origins = np.cumsum([0, *layout.lengths])
    if isinstance(gpu, str) or not layout.lengths:
        return plain.spans(logits, origins, blank), origins
    from . import kernels

    return kernels.spans(gpu, logits[None], blank, offsets=layout.offsets, most=int(origins[-1]))[0], origins


def _padded(
    gpu: backend.Gpu | str, logits: Tensor, lengths: Lengths | None, blank: int
) -> tuple[plain.Spans, np.ndarray]:
    clips, width, _ = logits.shape
    if isinstance(gpu, str):
        layout = Layout.of_rows(logits, frame_counts(logits, lengths))
        return _packed(gpu, layout.pack(logits), layout, blank)
    from . import kernels

    origins, most = np.arange(clips + 1) * width, clips * width
    if lengths is None:
        return kernels.spans(gpu, logits, blank, most=most)[0], origins
    if (
        isinstance(lengths, Tensor)
        and lengths.device == logits.device
        and lengths.shape == (clips,)
        and lengths.dtype in _INTEGERS
    ):
        # Reading these now would be a second wait for the GPU, so the kernel says whether they fit.
        table = backend.dense(lengths, torch.int64)
    else:
        known = frame_counts(logits, lengths)
        table, most = torch.from_numpy(np.array(known, np.int64)).to(logits.device, non_blocking=True), sum(known)
    found, fit = kernels.spans(gpu, logits, blank, lengths=table, most=most)
    if not fit:
        frame_counts(logits, lengths)
    return found, origins
