"""How tokens spell text."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from ..ops import Runs
from . import _native
from .transcript import Character, Transcript, Word

WORD_START = "▁"
"""SentencePiece's mark on a token that opens a word."""
_SPECIAL = re.compile(r"<.+>|\[.+\]")
_STRETCH = re.compile(r"(\s+)|(\S+)")


class Vocabulary:
    """The piece of text that each token writes, with a space wherever one word ends and the next starts."""

    def __init__(
        self,
        labels: Sequence[str],
        blank: int,
        word_delimiter: str | None,
        spare: Collection[str],
        tidy: Callable[[str], str] | None,
    ) -> None:
        self.labels = tuple(labels)
        if not all(isinstance(label, str) for label in self.labels) or isinstance(labels, dict):
            raise TypeError("labels must be a sequence of strings, in the order of the logits")
        if not 0 <= blank < len(self.labels):
            raise ValueError(f"the blank is token {blank}, but there are {len(self.labels)} labels")
        self.blank = blank
        self._tidy = tidy or str
        self._pieces = np.array(_native.spell(self.labels, word_delimiter), object)
        needed = (token for token, label in enumerate(self.labels) if not (label in spare or _SPECIAL.fullmatch(label)))
        self._fewest_logits = 1 + max(blank, max(needed, default=0))

    def check(self, logits: int) -> None:
        """Raise unless a model with this many logits per frame can go with these labels.

        Tokenizers append special tokens that the model never had, so those may be missing.
        """
        if not self._fewest_logits <= logits <= len(self.labels):
            raise ValueError(f"the logits have {logits} tokens, but the vocabulary has {len(self.labels)}")

    def ordinary_pieces(self) -> list[str]:
        """Those of the tokens that are neither the blank nor special."""
        pairs = enumerate(zip(self.labels, self.scored_pieces(), strict=True))
        return [piece for token, (label, piece) in pairs if token != self.blank and not _SPECIAL.fullmatch(label)]

    def scored_pieces(self) -> list[str]:
        """As beam search sees them: all white space ends a word, and the unknown token is one letter."""
        return [re.sub(r"\s", " ", self.mark_unknown(piece)) for piece in self._pieces]

    def mark_unknown(self, text: str) -> str:
        """With the unknown token as pyctcdecode writes it."""
        return _native.mark_unknown(text) if "<" in text or "[" in text else text

    def texts(self, runs: Runs, squeeze: bool = False) -> list[str]:
        """With `squeeze`, two delimiters in a row leave one space."""
        pieces = self._pieces.take(runs.tokens).tolist()
        texts = ("".join(pieces[first:end]) for first, end in pairwise(runs.offsets.tolist()))
        return [self._tidy(" ".join(text.split()) if squeeze else text.strip()) for text in texts]

    def transcripts(self, runs: Runs, frame_seconds: float, squeeze: bool = False) -> list[Transcript]:
        words, characters = self.words, self.characters
        return [
            Transcript(
                text,
                partial(words, runs, clip, frame_seconds),
                find_characters=partial(characters, runs, clip, frame_seconds),
            )
            for clip, text in enumerate(self.texts(runs, squeeze))
        ]

    def word_spans(self, runs: Runs, clip: int) -> tuple[list[str], list[int], list[int], list[float]]:
        """The words of a clip, their first frames, the frames after their last, and their confidences."""
        own = slice(*runs.offsets[clip : clip + 2].tolist())
        tokens = runs.tokens[own]
        text = "".join(self._pieces.take(tokens).tolist())
        # The run that wrote each character of the text.
        author = np.arange(own.start, own.stop).repeat(self._lengths.take(tokens))
        spaces = np.char.isspace(np.frombuffer(f" {text} ".encode("utf-32-le"), "<U1"))
        edges = (spaces[1:] != spaces[:-1]).nonzero()[0]
        first, last = author[edges[::2]], author[edges[1::2] - 1]
        # Every other range lies between two words. One more value lets the last word end with the text.
        lowest = np.minimum.reduceat(np.append(runs.confidences[author], 0), edges)[::2]
        return (
            list(map(self._tidy, text.split())),
            runs.starts[first].tolist(),
            runs.ends[last].tolist(),
            lowest.tolist(),
        )

    def words(self, runs: Runs, clip: int, frame_seconds: float) -> Iterator[Word]:
        for text, start, end, confidence in zip(*self.word_spans(runs, clip), strict=True):
            yield Word(text, *_seconds(start, end, frame_seconds), confidence)

    def characters(self, runs: Runs, clip: int, frame_seconds: float) -> Iterator[Character]:
        """One for each run that writes letters. A token with a space inside gives one to each of its words."""
        own = slice(*runs.offsets[clip : clip + 2].tolist())
        columns = self._pieces.take(runs.tokens[own]), runs.starts[own], runs.ends[own], runs.confidences[own]
        word, between_words = -1, True
        for piece, start, end, confidence in zip(*(column.tolist() for column in columns), strict=True):
            for space, letters in _STRETCH.findall(piece):
                if letters:
                    word += between_words
                    yield Character(self._tidy(letters), *_seconds(start, end, frame_seconds), confidence, word)
                between_words = bool(space)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.array([len(piece) for piece in self._pieces])


def _seconds(start: int, end: int, frame_seconds: float) -> tuple[float, float]:
    return round(start * frame_seconds, 6), round(end * frame_seconds, 6)
