"""Beam search: from tensors and options to the native core, on either back end, and back."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..ops import NonFiniteLogits, Runs
from . import _native, cuda
from .language_model import LanguageModel
from .options import to_native
from .spelling import Speller
from .transcript import Transcript
from .vocabulary import Vocabulary

_NATIVE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Found(NamedTuple):
    """The results of every clip, end to end and each clip's best first.

    Attributes:
        offsets: `[clips + 1]`, the index of each clip's first result, then the number of results.
        scores: `[results, 2]`, acoustic and total.
        runs: With results in the place of clips.
    """

    offsets: list[int]
    scores: np.ndarray
    runs: Runs

    @classmethod
    def of(cls, offsets: list[int], scores: np.ndarray, run_offsets: np.ndarray, runs: np.ndarray) -> Self:
        """From the native core's arrays."""
        tokens, starts, ends, confidences = runs.T
        return cls(offsets, scores, Runs(run_offsets, tokens, starts, ends, confidences.view(np.float32)))

    def transcripts(self, vocabulary: Vocabulary, frame_seconds: float) -> list[Transcript]:
        """Each clip's best, with the others as its alternatives."""
        results = vocabulary.transcripts(self.runs, frame_seconds, squeeze=True)
        for result, scores in zip(results, self.scores.tolist(), strict=True):
            result.acoustic_score, result.score = scores
        for best, end in pairwise(self.offsets):
            results[best].alternatives = results[best + 1 : end]
        return [results[best] for best in self.offsets[:-1]]


class BeamSearch:
    """The native tables for one vocabulary and language model. Threads may share them."""

    def __init__(self, vocabulary: Vocabulary, lm: LanguageModel | None) -> None:
        speller = Speller(vocabulary)
        self._pieces = _native.Pieces(vocabulary.scored_pieces(), vocabulary.blank)
        self._lexicon = speller.lexicon(lm) if lm else None
        self._lm = lm
        self._mirrors: cuda.Mirrors = {}
        # Callers pass the same list again and again, and preparing a long one takes longer than searching a clip.
        self._hotwords = lru_cache(maxsize=8)(speller.hotwords)

    def __call__(
        self,
        logits: Tensor,
        lengths: tuple[int, ...],
        hotwords: Iterable[str] | None = None,
        backend: str | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> Found:
        request = self._request(hotwords, backend, threads, **options)
        # The CUDA back end has not been measured faster at any size, so it runs only when it is named.
        device = cuda.Device(logits.device, self._mirrors) if backend == "cuda" else None
        rows = _rows(logits, device.where if device else "cpu")
        try:
            return Found.of(*_native.search(*request, rows, lengths, threads or torch.get_num_threads(), device))
        except _native.BrokenFrame as error:
            raise NonFiniteLogits(*error.args) from None

    def stream(self, hotwords: Iterable[str] | None, **options: Any) -> "BeamStream":
        return BeamStream(_native.Stream(*self._request(hotwords, **options)))

    def _request(
        self, hotwords: Iterable[str] | None, backend: str | None = None, threads: int | None = None, **options: Any
    ) -> tuple[_native.Pieces, _native.Lexicon | None, _native.Hotwords | None, _native.Options]:
        settings = to_native(self._lm.weights if self._lm else {}, options)
        boosted = self._hotwords(words) if (words := joined(hotwords)) else None
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise ValueError(f"threads must be a positive integer, not {threads!r}")
        if backend not in (None, "cpu", "cuda"):
            raise ValueError(f'backend must be "cpu" or "cuda", not {backend!r}')
        return self._pieces, self._lexicon, boosted, settings


class BeamStream:
    """One clip's search, which waits between pieces. It runs on the host, whose bits both back ends give."""

    def __init__(self, native: _native.Stream) -> None:
        self._native = native

    def feed(self, logits: Tensor) -> None:
        try:
            self._native.feed(_rows(logits, "cpu"), len(logits))
        except _native.BrokenFrame as error:
            raise NonFiniteLogits(*error.args) from None

    def finish(self, vocabulary: Vocabulary, frame_seconds: float) -> Transcript:
        return Found.of(*self._native.finish()).transcripts(vocabulary, frame_seconds)[0]


def _rows(logits: Tensor, device: torch.device | str) -> Any:
    logits = logits.detach().to(device)
    if logits.dtype not in _NATIVE_DTYPES:
        logits = logits.float()
    return to_dlpack(logits if logits.stride(-1) == 1 else logits.contiguous())


def joined(hotwords: Iterable[str] | None) -> str:
    """Each word of a phrase counts by itself, so one string says it all."""
    if hotwords is None or isinstance(hotwords, str):
        return hotwords or ""
    try:
        return " ".join(hotwords)
    except TypeError as error:
        raise TypeError(f"hotwords must be strings: {error}") from None
