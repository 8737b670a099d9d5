"""Cutting a long recording into overlapping windows, and joining their logits.

Every window starts on the frame grid of the whole recording, so a frame keeps its time however many windows come
before it. The model is unsure near a window's edges, and there its neighbour's frames are used.
"""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from .arrays import Samples
from .sources import Recording, reason

SECONDS = 10
"""Models learn from one speaker at a time, and make more errors in a window that has several."""
WHOLE_SECONDS = 35
"""A clip no longer than this is taken for one utterance, as in LibriSpeech, and gets the text that stock gives it."""
OVERLAP_SECONDS = 2
MAX_SECONDS = 3600
"""Attention's work grows with the square of a window's length."""
_FEWEST_SHARED = 4
"""Frames. A window has one or two fewer than its length suggests, since each reaches past the start of the next."""


class Window(NamedTuple):
    """`frame` is that of the recording at which it starts. `fresh` counts the samples that no earlier window had."""

    recording: Recording
    samples: Samples
    frame: int
    fresh: int
    last: bool

    @property
    def whole(self) -> bool:
        return self.last and not self.frame


class Cutter(NamedTuple):
    """In samples: between frames, between windows, the windows' overlap, and the longest clip that runs whole."""

    hop: int
    step: int
    overlap: int
    whole: int

    @classmethod
    def of(cls, seconds: float | None, rate: int, hop: int) -> Self:
        shortest = 2 * _FEWEST_SHARED * hop / rate
        if seconds is not None and not shortest <= seconds <= MAX_SECONDS:
            raise ValueError(f"window must be from {shortest:g} to {MAX_SECONDS} seconds, not {seconds}")
        frames = round((seconds or SECONDS) * rate) // hop
        shared = max(_FEWEST_SHARED, min(OVERLAP_SECONDS * rate // hop, frames // 4))
        return cls(hop, (frames - shared) * hop, shared * hop, round((seconds or WHOLE_SECONDS) * rate))

    def windows(self, recording: Recording) -> Generator[Window, None, None]:
        """At least one. If reading fails they cover what came before, and the recording has a `fault`."""
        start, length = 0, 0
        pieces: list[Samples] = []
        # Enough is held back that the last window need not be a scrap.
        reserve = max(self.whole, 2 * self.step + self.overlap)

        def cut(samples: Samples, step: int, last: bool = False) -> Window:
            own = samples if last else samples[: step + self.overlap]
            return Window(recording, own, start // self.hop, len(own) - (start and self.overlap), last)

        try:
            with closing(recording.pieces):
                for piece in recording.pieces:
                    pieces.append(piece)
                    length += len(piece)
                    while length > reserve:
                        samples = _joined(pieces)
                        yield cut(samples, self.step)
                        start, length, pieces = start + self.step, length - self.step, [samples[self.step :]]
        except Exception as error:
            recording.fault = recording.fault or reason(error)

        samples = _joined(pieces)
        if start or length > self.whole:
            for remaining in range(-(-(length - self.overlap) // self.step), 1, -1):
                step = -(-(len(samples) - self.overlap) // (remaining * self.hop)) * self.hop
                yield cut(samples, step)
                start, samples = start + step, samples[step:]
        yield cut(samples, 0, last=True)


class Joiner:
    """Takes the logits of a recording's windows in order, and gives back each frame of the recording once."""

    def __init__(self) -> None:
        self._held: Tensor | None = None
        self._frame = 0

    def add(self, window: Window, logits: Tensor) -> list[Tensor]:
        """The frames that are now settled. `logits` is `[frames, tokens]`, float32 and on the host."""
        settled, seam = [], 0
        if self._held is not None:
            own = window.frame - self._frame
            if own > len(self._held):
                raise ValueError("the model gives fewer frames than its strides imply, so windows cannot be joined")
            shared = self._held[own : own + len(logits)]
            seam = _seam(shared.numpy().argmax(1), logits[: len(shared)].numpy().argmax(1))
            settled.append(self._held[: own + seam])
        self._held, self._frame = logits[seam:], window.frame + seam
        return [*settled, self._held] if window.last else settled


def _seam(before: np.ndarray, after: np.ndarray) -> int:
    """Where to pass from one window's best tokens to the next one's, on the frames that they share.

    The two may put a letter a frame apart, and a seam between would double it or drop it. So the seam goes in the
    midst of their longest agreement, away from either window's edge.
    """
    margin = len(before) // 4
    differences = margin + np.flatnonzero((before != after)[margin : len(before) - margin])
    bounds = np.concatenate([[margin - 1], differences, [len(before) - margin]])
    longest = np.diff(bounds).argmax()
    return int(bounds[longest] + bounds[longest + 1] + 1) // 2


def _joined(pieces: list[Samples]) -> Samples:
    """Audio that is on a GPU comes in one piece."""
    return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.float32), *pieces])
