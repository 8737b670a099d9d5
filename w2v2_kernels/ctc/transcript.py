"""What decoding gives for one clip."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple


class Word(NamedTuple):
    """`start` and `end` are seconds into the clip. `confidence` is the probability of the word's least sure token.

    `guessed` marks an aligned word that the model cannot spell, whose times come from its neighbours.
    """

    text: str
    start: float
    end: float
    confidence: float
    guessed: bool = False


class Character(NamedTuple):
    """One token's text, which is a letter in most vocabularies, and the index of its word."""

    text: str
    start: float
    end: float
    confidence: float
    word: int


class Transcript:
    """A clip's text and its words.

    Args:
        find_words: Called when `words` is first read. Making them costs more than all the rest of greedy decoding.
        find_characters: The same for `characters`.

    Attributes:
        acoustic_score: From beam search: the natural log of the probability of the alignments that it kept.
        score: That plus the language model's and the hotwords' terms, by which texts are ranked.
        alternatives: The runners-up, from the best down.
        error: From alignment: why this clip's text could not be aligned. It then has no words.
    """

    acoustic_score: float | None = None
    score: float | None = None
    alternatives: Sequence["Transcript"] = ()
    error: str | None = None

    def __init__(
        self,
        text: str,
        find_words: Callable[[], Iterable[Word]],
        acoustic_score: float | None = None,
        score: float | None = None,
        *,
        find_characters: Callable[[], Iterable[Character]] = tuple,
    ) -> None:
        self.text, self.acoustic_score, self.score = text, acoustic_score, score
        self._find_words, self._find_characters = find_words, find_characters

    @cached_property
    def words(self) -> list[Word]:
        return list(self._find_words())

    @cached_property
    def characters(self) -> list[Character]:
        return list(self._find_characters())

    @property
    def confidence(self) -> float:
        """The mean of the words' confidences, or 0 if there are no words. Guessed ones do not count."""
        return fmean([word.confidence for word in self.words if not word.guessed] or [0.0])

    def __eq__(self, other: object) -> bool:
        return (self.text, self.words) == (other.text, other.words) if isinstance(other, Transcript) else NotImplemented

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Transcript({self.text!r})"
