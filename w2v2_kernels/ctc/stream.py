"""Decoding one recording whose logits arrive in pieces."""

from collections.abc import Callable
from threading import Lock

import numpy as np
from torch import Tensor

from .. import ops
from .arrays import Array
from .beam import BeamStream
from .transcript import Transcript
from .vocabulary import Vocabulary


class GreedyStream:
    """Decodes each piece by itself, and in the end joins the runs that a seam cut."""

    def __init__(self, blank: int) -> None:
        self._blank = blank
        self._frames = 0
        self._runs: list[tuple[np.ndarray, ...]] = [(*np.empty((3, 0), np.int64), np.empty(0, np.float32))]

    def feed(self, logits: Tensor) -> None:
        try:
            runs = ops.greedy(logits[None], None, self._blank)
        except ops.NonFiniteLogits as error:
            raise ops.NonFiniteLogits(0, self._frames + error.frame) from None
        self._runs.append((runs.tokens, runs.starts + self._frames, runs.ends + self._frames, runs.confidences))
        self._frames += len(logits)

    def finish(self, vocabulary: Vocabulary, frame_seconds: float) -> Transcript:
        tokens, starts, ends, confidences = map(np.concatenate, zip(*self._runs, strict=True))
        opens = np.ones(len(tokens), bool)
        opens[1:] = (tokens[1:] != tokens[:-1]) | (starts[1:] != ends[:-1])
        first = opens.nonzero()[0]
        ends, confidences = np.maximum.reduceat(ends, first), np.maximum.reduceat(confidences, first)
        runs = ops.Runs(np.array([0, len(first)]), tokens[first], starts[first], ends, confidences)
        return vocabulary.transcripts(runs, frame_seconds)[0]


class Stream:
    """What `CTCDecoder.stream` returns: `feed` it a recording's logits in order, then `finish` it."""

    def __init__(
        self,
        decoding: GreedyStream | BeamStream,
        checked: Callable[[Array], Tensor],
        vocabulary: Vocabulary,
        frame_seconds: float,
    ) -> None:
        self._state: GreedyStream | BeamStream | Transcript = decoding
        self._checked, self._vocabulary, self._frame_seconds = checked, vocabulary, frame_seconds
        self._lock = Lock()  # The search runs without the GIL.

    def feed(self, logits: Array) -> None:
        """Decode the next `[frames, tokens]`, which are not kept. A piece that raises leaves the stream as it was.

        Each piece on a GPU costs one wait for it, so join those that are ready together.
        """
        with self._lock:
            if isinstance(self._state, Transcript):
                raise ValueError("this stream is finished")
            self._state.feed(self._checked(logits))

    def finish(self) -> Transcript:
        """The whole recording's transcript, with times from its start."""
        with self._lock:
            if not isinstance(self._state, Transcript):
                self._state = self._state.finish(self._vocabulary, self._frame_seconds)
            return self._state
