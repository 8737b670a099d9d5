"""Greedy CTC decoding: each frame's best token, with repeats merged and blanks dropped."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...packing import Layout, Lengths, host_lengths
from .. import backend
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


class NonFiniteLogits(ValueError):
    """A frame has no probabilities: a logit is NaN or +inf, or all are -inf."""

    def __init__(self, clip: int, frame: int) -> None:
        super().__init__(clip, frame)
        self.clip, self.frame = clip, frame

    def __str__(self) -> str:
        return f"the logits of clip {self.clip} are NaN or infinite at frame {self.frame}"


def greedy(logits: Tensor, lengths: Lengths | Layout | None = None, blank: int = 0) -> Runs:
    """Decode `[clips, frames, tokens]` logits with their `lengths`, or `[frames, tokens]` with their layout.

    Ties go to the first token. A frame whose best logit is -100 counts as blank, since `Trainer` pads with that.
    """
    if logits.dim() != (2 if isinstance(lengths, Layout) else 3) or not logits.is_floating_point():
        raise ValueError(
            "logits must be floating-point, and [clips, frames, tokens] or, with a layout, [frames, tokens], "
            f"not {logits.dtype} {tuple(logits.shape)}"
        )
    if not 0 <= blank < logits.shape[-1]:
        raise ValueError(f"the blank is token {blank}, but the logits have {logits.shape[-1]} tokens")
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
        layout = Layout.of_rows(logits, None if lengths is None else _checked(lengths, logits))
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
        known = _checked(lengths, logits)
        table, most = torch.from_numpy(np.array(known, np.int64)).to(logits.device, non_blocking=True), sum(known)
    found, fit = kernels.spans(gpu, logits, blank, lengths=table, most=most)
    if not fit:
        _checked(lengths, logits)
    return found, origins


def _checked(lengths: Lengths, logits: Tensor) -> tuple[int, ...]:
    known = host_lengths(lengths)
    if len(known) != len(logits) or max(known, default=0) > logits.shape[1]:
        raise ValueError(f"lengths {known} do not fit logits of shape {tuple(logits.shape)}: they count frames")
    return known
