"""Beam search: from tensors and options to the native core, on either back end, and back."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..ops import NonFiniteLogits, Runs
from . import _native, cuda
from .language_model import LanguageModel
from .options import to_native
from .spelling import Speller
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
        settings = to_native(self._lm.weights if self._lm else {}, options)
        boosted = self._hotwords(words) if (words := joined(hotwords)) else None
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise ValueError(f"threads must be a positive integer, not {threads!r}")
        if backend not in (None, "cpu", "cuda"):
            raise ValueError(f'backend must be "cpu" or "cuda", not {backend!r}')
        # The CUDA back end has not been measured faster at any size, so it runs only when it is named.
        device = cuda.Device(logits.device, self._mirrors) if backend == "cuda" else None

        logits = logits.detach().to(device.where if device else "cpu")
        if logits.dtype not in _NATIVE_DTYPES:
            logits = logits.float()
        rows = to_dlpack(logits if logits.stride(-1) == 1 else logits.contiguous())
        try:
            offsets, scores, run_offsets, runs = _native.search(
                self._pieces,
                self._lexicon,
                boosted,
                settings,
                rows,
                lengths,
                threads or torch.get_num_threads(),
                device,
            )
        except _native.BrokenFrame as error:
            raise NonFiniteLogits(*error.args) from None
        tokens, starts, ends, confidences = runs.T
        return Found(offsets, scores, Runs(run_offsets, tokens, starts, ends, confidences.view(np.float32)))


def joined(hotwords: Iterable[str] | None) -> str:
    """Each word of a phrase counts by itself, so one string says it all."""
    if hotwords is None or isinstance(hotwords, str):
        return hotwords or ""
    try:
        return " ".join(hotwords)
    except TypeError as error:
        raise TypeError(f"hotwords must be strings: {error}") from None
