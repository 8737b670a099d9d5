"""The extension that python/ builds from csrc/."""

from collections.abc import Callable, Sequence
from mmap import mmap
from typing import Any

import numpy as np

class NgramModel:
    order: int
    counts: list[int]
    words: bytes
    has_backoff: np.ndarray
    unigram_scores: np.ndarray
    def ordinary_lines(self) -> bytes: ...
    def default_list(self) -> bytes: ...
    def score(self, ids: list[int], bos: bool, eos: bool) -> list[float]: ...

KENLM_START: bytes

def read_arpa(read: Callable[[int], bytes], likely_bytes: int) -> NgramModel: ...
def read_kenlm(file: bytes | mmap) -> NgramModel: ...

class Options:
    beam_width: int
    n_best: int
    beam_prune_logp: float
    token_min_logp: float
    alpha: float
    beta: float
    unk_score_offset: float
    hotword_weight: float
    lm_score_boundary: bool
    prune_history: bool
    prune_history_from: int
    worst_alignment: bool
    def check(self) -> None: ...

def spell(labels: Sequence[str], word_delimiter: str | None) -> list[str]: ...
def mark_unknown(text: str) -> str: ...
def spellable(lines: bytes, letters: str) -> bytes: ...
def is_most(model: NgramModel, chosen: bytes) -> bool: ...

class Pieces:
    def __init__(self, pieces: Sequence[str], blank: int) -> None: ...

class Lexicon:
    def __init__(self, model: NgramModel, listed: bytes) -> None: ...
    def add(self, lines: bytes, chosen: bytes = b"") -> None: ...

class Hotwords:
    def __init__(self, words: Sequence[str]) -> None: ...

class Stream:
    def __init__(
        self, pieces: Pieces, lexicon: Lexicon | None, hotwords: Hotwords | None, options: Options
    ) -> None: ...
    def feed(self, logits: Any, frames: int) -> None: ...
    def finish(self) -> tuple[list[int], np.ndarray, np.ndarray, np.ndarray]: ...

class BrokenFrame(ValueError): ...

def search(
    pieces: Pieces,
    lexicon: Lexicon | None,
    hotwords: Hotwords | None,
    options: Options,
    logits: Any,
    lengths: Sequence[int],
    threads: int,
    device: Any,
) -> tuple[list[int], np.ndarray, np.ndarray, np.ndarray]:
    """Each clip's first result; `[results, 2]` scores; each result's first run; `[runs, 4]`, as `w2v2::Run`."""

def kernel_sources() -> dict[str, bytes]: ...
def turn_forwards(capsule: Any) -> list[int]: ...
def align(logits: np.ndarray, clips: np.ndarray, labels: np.ndarray, blank: int, threads: int, out: np.ndarray) -> None:
    """`clips` is `[clips, 4]`, as `ops.align.Clips`. Fills `out`, `[3, frames]`, as `ops.align.Paths`."""
