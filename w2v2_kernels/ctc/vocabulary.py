"""How tokens spell text."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise

import numpy as np

from ..ops import Runs
from .transcript import Word

WORD_START = "▁"
"""SentencePiece's mark on a token that opens a word."""
_CONTINUATION = "##"
_SPECIAL = re.compile(r"<.+>|\[.+\]")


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
        self._pieces = np.array(_spell(self.labels, word_delimiter), object)
        needed = (token for token, label in enumerate(self.labels) if not (label in spare or _SPECIAL.fullmatch(label)))
        self._fewest_logits = 1 + max(blank, max(needed, default=0))

    def check(self, logits: int) -> None:
        """Raise unless a model with this many logits per frame can go with these labels.

        Tokenizers append special tokens that the model never had, so those may be missing.
        """
        if not self._fewest_logits <= logits <= len(self.labels):
            raise ValueError(f"the logits have {logits} tokens, but the vocabulary has {len(self.labels)}")

    def texts(self, runs: Runs) -> list[str]:
        pieces = self._pieces.take(runs.tokens).tolist()
        return [self._tidy("".join(pieces[first:end]).strip()) for first, end in pairwise(runs.offsets.tolist())]

    def words(self, runs: Runs, clip: int, frame_seconds: float) -> Iterator[Word]:
        own = slice(*runs.offsets[clip : clip + 2])
        pieces = self._pieces.take(runs.tokens[own])
        # The run that wrote each character of the text.
        author = np.arange(own.start, own.stop).repeat([len(piece) for piece in pieces])
        for match in re.finditer(r"\S+", "".join(pieces)):
            first, last = author[match.start()], author[match.end() - 1]
            start, end = (round(int(frame) * frame_seconds, 6) for frame in (runs.starts[first], runs.ends[last]))
            yield Word(self._tidy(match[0]), start, end, float(runs.confidences[first : last + 1].min()))


def _spell(labels: Sequence[str], word_delimiter: str | None) -> list[str]:
    continuations = [label.startswith(_CONTINUATION) and label != _CONTINUATION for label in labels]
    if word_delimiter not in labels and any(continuations):
        pairs = zip(labels, continuations, strict=True)
        return [label.removeprefix(_CONTINUATION) if continues else f" {label}" for label, continues in pairs]
    return [" " if label == word_delimiter else label.replace(WORD_START, " ") for label in labels]
