"""From text as people write it to the labels that a model would give its speech."""

import re
import unicodedata
from array import array
from functools import cache, lru_cache
from typing import NamedTuple

from .vocabulary import Vocabulary

LABEL_BYTES = 4

_ANY = "\0"
"""Stands for the wildcard among letters."""
_ANY_RUN = re.compile(f"{_ANY}+")
_APOSTROPHES = "'’ʼ‘ʻ`´′"  # noqa: RUF001
_LIGATURES = {"æ": "ae", "œ": "oe"}
_SPOKEN_SIGNS = "&%‰#@§°+−×÷±="  # noqa: RUF001
_BREAKS = "/…_"


class Script(NamedTuple):
    """A clip's words, the labels of each, and all its labels, with the delimiters."""

    words: list[str]
    spellings: list[bytes]
    labels: bytes


class Unwritable(ValueError):
    """A word that the vocabulary can neither spell nor approach."""


class Writer:
    """Spells words with the first `tokens` of a vocabulary. Labels are the bytes of int32s, which join quickly.

    Attributes:
        delimiter: The labels between two words: one, or none.
    """

    def __init__(self, vocabulary: Vocabulary, tokens: int) -> None:
        ordinary = set(vocabulary.ordinary_pieces()) - {""}
        self._tokens: dict[str, int] = {}
        for token, piece in enumerate(vocabulary.scored_pieces()[:tokens]):
            if piece in ordinary and token != vocabulary.blank:
                self._tokens.setdefault(unicodedata.normalize("NFC", piece), token)
        self._letters = set("".join(self._tokens))
        self._longest = max(map(len, self._tokens), default=1)
        opening = [piece.startswith(" ") for piece in self._tokens if piece != " "]
        self._marks_starts, self._whole_words = any(opening), any(opening) and all(opening)
        self._tokens[_ANY] = tokens

        self.delimiter = b"" if self._marks_starts else self._labels(" ")
        self._respell = cache(self._nearest)
        self._spell = lru_cache(maxsize=1 << 16)(self._word)

    def script(self, text: str) -> Script:
        words = text.split()
        spellings = list(map(self._spell, words))
        return Script(words, spellings, self.delimiter.join(filter(None, spellings)))

    def _word(self, word: str) -> bytes:
        """With a wildcard wherever it is spoken but cannot be spelled."""
        composed = unicodedata.normalize("NFC", word)
        if not word.strip("*"):
            letters = _ANY
        elif self._whole_words:
            return self._whole_word(composed)
        else:
            letters = _ANY_RUN.sub(_ANY, " ".join("".join(map(self._respell, composed)).split()))
        return self._labels(f" {letters}" if self._marks_starts and letters else letters)

    def _whole_word(self, word: str) -> bytes:
        for form in (word, word.lower(), word.upper()):
            if f" {form}" in self._tokens:
                return self._labels(f" {form}")
        if any(map(str.isalnum, word)):
            raise Unwritable(f"{word!r} is not a token: the tokens are phonemes or whole words, with spaces between")
        return b""

    def _nearest(self, letter: str) -> str:
        """What the tokens' letters make of any character."""
        forms = _APOSTROPHES if letter in _APOSTROPHES else (letter.lower(), letter.upper(), letter.casefold())
        for form in (letter, *forms):
            if self._letters.issuperset(form):
                return form
        kind = unicodedata.category(letter)
        if letter in _APOSTROPHES:
            return ""
        if kind == "Pd" or letter in _BREAKS:
            return " "
        if (plainer := _plainer(letter)) != letter:
            return "".join(map(self._respell, plainer))
        return _ANY if kind[0] in "LN" or kind == "Sc" or letter in _SPOKEN_SIGNS else ""

    def _labels(self, letters: str) -> bytes:
        tokens = self._tokens
        if self._longest == 1:
            return array("i", [tokens[letter] for letter in letters if letter in tokens]).tobytes()

        # For each prefix: the fewest misses and then tokens that write it, and its last token's start and label.
        best: list[tuple[int, int, int, int | None]] = [(0, 0, 0, None)]
        for end, letter in enumerate(letters, 1):
            ways = [(best[-1][0] + 1, best[-1][1] + 1, end - 1, tokens[_ANY] if letter.isalnum() else None)]
            for start in range(max(end - self._longest, 0), end):
                if (token := tokens.get(letters[start:end])) is not None:
                    ways.append((best[start][0], best[start][1] + 1, start, token))
            best.append(min(ways, key=lambda way: way[:2]))
        labels, end = array("i"), len(letters)
        while end:
            *_, end, token = best[end]
            if token is not None and not (token == tokens[_ANY] and token in labels[-1:]):
                labels.append(token)
        return labels[::-1].tobytes()


def _plainer(letter: str) -> str:
    """Its parts, or without the stroke or hook that Unicode does not count as a part."""
    if (parts := unicodedata.normalize("NFKD", letter)) != letter:
        return parts
    base, marked, _ = unicodedata.name(letter, "").partition(" WITH ")
    try:
        return unicodedata.lookup(base) if marked else _LIGATURES[letter.lower()]
    except KeyError:
        return letter
