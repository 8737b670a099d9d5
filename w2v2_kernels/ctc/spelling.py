"""Writing the words of a language model, and hotwords, in the letters that the tokens have."""

import re
import warnings
from functools import cached_property
from io import StringIO

import numpy as np

from . import _native
from .language_model import LanguageModel
from .vocabulary import Vocabulary

# Where a letter's other case depends on its place in the word, or on the language.
_FINAL_SIGMA = re.compile(r"(?<=\w)Σ\b")
_TURKISH_CASES = dict(zip("iıİI", "İIiı", strict=True))  # noqa: RUF001


class Speller:
    """A letter that no token has is written in its other case, if the tokens have that."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces = set(vocabulary.ordinary_pieces())
        self._letters = set("".join(self._pieces))

    def lexicon(self, lm: LanguageModel) -> _native.Lexicon:
        # The words stay in one string, a line each: as a list, they would take half the memory of their n-grams.
        lines = lm.ordinary_lines()
        forms = [_encoded(form) for form in (self._respell(lines), *self._other_cases(lines))]
        self._check_fit(lm, forms)

        lexicon = _native.Lexicon(lm.ngrams, b"" if lm.listed is None else lm.listed.tobytes())
        # Words that differ only in case may come to one spelling. It goes to the one that had it, or the likeliest.
        if forms[0] != (written := _encoded(lines)) and (as_they_are := self._spellable(written)).any():
            lexicon.add(written, as_they_are.tobytes())
        for form in forms:
            lexicon.add(form)
        return lexicon

    def hotwords(self, text: str) -> _native.Hotwords:
        """Words that cannot be spelled are left out, with a warning."""
        asked = text.split()
        words = dict(zip(asked, self._respell(text).split(), strict=True))
        if missing := [word for word, spelling in words.items() if not self._can_spell(spelling)]:
            warnings.warn(f"the vocabulary cannot spell these hotwords, so they are ignored: {missing}", stacklevel=2)
        return _native.Hotwords([words[word] for word in words.keys() - set(missing)])

    def _respell(self, text: str) -> str:
        if "ς" in self._letters and "Σ" not in self._letters:
            text = _FINAL_SIGMA.sub("ς", text)
        dotted = _TURKISH_CASES if self._is_turkish(text) else {}
        others = {letter: dotted.get(letter) or letter.swapcase() for letter in set(text) - self._letters}
        table = {ord(letter): other for letter, other in others.items() if self._letters.issuperset(other)}
        return text.translate(table)

    def _is_turkish(self, text: str) -> bool:
        """By share, because the tokens and words of other languages often have a stray Turkish letter."""
        counts = {letter: text.count(letter) for letter in _TURKISH_CASES}
        own = {letter for letter in counts if not letter.isascii()}
        return bool(own & self._letters) and 10 * sum(map(counts.__getitem__, own)) > sum(counts.values())

    def _other_cases(self, lines: str) -> list[str]:
        """Where the tokens have both cases and the model has one, its words stand for their other usual forms."""
        both_cases = any(letter.isupper() and letter.lower() in self._letters for letter in self._letters)
        if not (both_cases and (lines.islower() or lines.isupper())):
            return []
        return [self._respell(lines.swapcase()), self._respell("".join(map(str.capitalize, StringIO(lines))))]

    def _spellable(self, lines: bytes) -> np.ndarray:
        return np.frombuffer(_native.spellable(lines, "".join(self._letters)), bool)

    def _check_fit(self, lm: LanguageModel, forms: list[bytes]) -> None:
        spelled = np.any([self._spellable(form) for form in forms], axis=0)
        if not (spelled.any() and _native.is_most(lm.ngrams, spelled.tobytes())):
            missed = ~spelled & [bool(line) for line in forms[0].split(b"\n")[:-1]]
            example = lm.words[np.where(missed, lm.ngrams.unigram_scores, -np.inf).argmax()]
            if not spelled.any():
                raise ValueError(f"the vocabulary can spell no word of {lm.path}, such as {example!r}")
            warnings.warn(f"the vocabulary cannot spell most words of {lm.path}, such as {example!r}", stacklevel=2)
        if " " not in self._letters:
            warnings.warn(
                "the vocabulary has no word delimiter, so a clip is one word to the language model", stacklevel=2
            )

    @cached_property
    def _single_letters(self) -> set[str]:
        return {piece for piece in self._pieces if len(piece) == 1}

    def _can_spell(self, word: str) -> bool:
        if " " in self._pieces and self._single_letters.issuperset(word):
            return True
        text = f" {word}" if " " in self._letters else word
        ends = [0]
        for end in range(1, len(text) + 1):
            if any(text[start:end] in self._pieces for start in reversed(ends)):
                ends.append(end)
        return ends[-1] == len(text)


def _encoded(lines: str) -> bytes:
    return lines.encode(errors="surrogateescape")
