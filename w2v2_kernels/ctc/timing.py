"""From aligned paths to the times of the words, as they were written, and of their tokens."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple, Self

import numpy as np

from ..ops import Runs
from ..ops.align import Paths
from .transcript import Character, Word
from .vocabulary import Vocabulary
from .writing import LABEL_BYTES, Script

_HEARD = 0.01
"""Punctuation that is less likely than this lies wherever it cost least, which may be far into a silence."""


class Pieces(NamedTuple):
    """For each token and then the wildcard: its text, whether that is nothing, and whether it is only punctuation."""

    texts: np.ndarray
    silent: np.ndarray
    punctuation: np.ndarray

    @classmethod
    def of(cls, vocabulary: Vocabulary, tokens: int) -> Self:
        each = np.arange(tokens + 1)
        texts = vocabulary.texts(Runs(each, each[:-1], each, each, each))
        texts[vocabulary.blank] = ""
        silent = [not text for text in texts]
        punctuation = [all(unicodedata.category(letter)[0] == "P" for letter in text) for text in texts]
        return cls(np.array([*texts, ""], object), np.array([*silent, False]), np.array([*punctuation, False]))


class _Spans(NamedTuple):
    """The labels that give words their times, and the word of each, counted through the batch."""

    tokens: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    confidences: np.ndarray
    words: np.ndarray


@dataclass
class Timing:
    """Works on the whole batch at once, when words are first asked for."""

    pieces: Pieces
    scripts: list[Script]
    delimiter_bytes: int
    labels: np.ndarray
    counts: np.ndarray
    frames: np.ndarray
    paths: Paths
    frame_seconds: float

    def words(self, clip: int) -> Iterator[Word]:
        own = slice(*self._offsets[clip : clip + 2])
        return map(Word._make, zip(self.scripts[clip].words, *(field[own] for field in self._words), strict=True))

    def characters(self, clip: int) -> Iterator[Character]:
        spans, first = self._spans, self._offsets[clip]
        own = np.arange(*spans.words.searchsorted(self._offsets[clip : clip + 2]))
        own = own[spans.tokens[own] != self._wildcard]
        texts, words = self.pieces.texts[spans.tokens[own]], spans.words[own] - first
        fields = texts, spans.starts[own], spans.ends[own], spans.confidences[own], words
        return map(Character._make, zip(*(field.tolist() for field in fields), strict=True))

    @property
    def _wildcard(self) -> int:
        return len(self.pieces.texts) - 1

    @cached_property
    def _offsets(self) -> list[int]:
        """The index of each clip's first word, then the number of words."""
        return list(accumulate((len(script.words) for script in self.scripts), initial=0))

    @cached_property
    def _owners(self) -> np.ndarray:
        """The word of each label. A delimiter goes with the word before it."""
        spellings = chain.from_iterable(script.spellings for script in self.scripts)
        sizes = np.fromiter(map(len, spellings), np.int64, self._offsets[-1])
        spelled = sizes.nonzero()[0]
        sizes[spelled] += self.delimiter_bytes
        last_words = spelled[spelled.searchsorted(np.array(self._offsets[1:])[self.counts > 0]) - 1]
        sizes[last_words] -= self.delimiter_bytes
        return np.arange(len(sizes)).repeat(sizes // LABEL_BYTES)

    @cached_property
    def _spans(self) -> _Spans:
        paths, pieces = self.paths, self.pieces
        frame = (paths.places >= 0).nonzero()[0]
        clip = np.arange(len(self.frames)).repeat(self.frames)[frame]
        label = paths.places[frame] + (self.counts.cumsum() - self.counts)[clip]
        token = self.labels[label]
        # A wildcard counts only where it took speech.
        spoken = ~pieces.silent[np.where(token == self._wildcard, paths.heard[frame], token)]
        frame, clip, label = frame[spoken], clip[spoken], label[spoken]

        first, last = _groups(label)
        tokens, words = self.labels[label[first]], self._owners[label[first]]
        confidences = np.maximum.reduceat(paths.probabilities[frame], first)
        frame -= (self.frames.cumsum() - self.frames)[clip]
        starts, ends = (np.round(edge * self.frame_seconds, 6) for edge in (frame[first], frame[last] + 1))

        # Each word runs from its first firm label to its last.
        firm = (~pieces.punctuation[tokens] | (confidences >= _HEARD)).nonzero()[0]
        opens, closes = _groups(words[firm])
        depth = np.zeros(len(words) + 1, np.int8)
        depth[firm[opens]] = 1
        depth[firm[closes] + 1] -= 1
        inside = depth[:-1].cumsum() > 0
        return _Spans(*(field[inside] for field in (tokens, starts, ends, confidences, words)))

    @cached_property
    def _words(self) -> tuple[list, ...]:
        """The starts, ends and confidences of all words, and which are guessed."""
        spans, offsets, total = self._spans, np.array(self._offsets), self._offsets[-1]
        first, last = _groups(spans.words)
        timed = spans.words[first]
        starts, ends, confidences = np.zeros((3, total))
        starts[timed], ends[timed] = spans.starts[first], spans.ends[last]
        lowest = np.minimum.reduceat(np.where(spans.tokens == self._wildcard, np.inf, spans.confidences), first)
        confidences[timed] = np.where(lowest == np.inf, 0, lowest)
        guessed = np.ones(total, bool)
        guessed[timed] = False

        # A word with no speech of its own sits at the end of the word before it, or else at the start of the next.
        untimed = guessed.nonzero()[0]
        clip, place = offsets.searchsorted(untimed, side="right") - 1, timed.searchsorted(untimed)
        neighbours = np.concatenate([[-1], timed, [total]])
        before, after = neighbours[place], neighbours[place + 1]
        ahead = np.where(after < offsets[clip + 1], starts.take(after, mode="clip"), 0)
        starts[untimed] = ends[untimed] = np.where(before >= offsets[clip], ends[before], ahead)
        guessed[self._owners[self.labels == self._wildcard]] = True
        return starts.tolist(), ends.tolist(), confidences.tolist(), guessed.tolist()


def _groups(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last index of each run of equal, non-negative values."""
    edges = np.diff(values, prepend=-1, append=-1).nonzero()[0]
    return edges[:-1], edges[1:] - 1
