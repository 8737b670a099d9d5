"""`LanguageModel`: n-grams, the list of words that count as known, and the weights that suit them."""

import json
import os
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from . import ngram_files, pretrained
from .options import Weights, to_native
from .pretrained import Name

MARKS = ("<unk>", "<s>", "</s>")
_ATTRIBUTES = {
    "alpha": "alpha",
    "beta": "beta",
    "unk_score_offset": "unk_score_offset",
    "score_boundary": "lm_score_boundary",
}


class LanguageModel:
    """A word-level n-gram model of order 6 or less. Any number of decoders and threads may share one.

    Args:
        path: An ARPA file, plain or gzipped, or a KenLM binary.
        unigrams: The words that count as known, or a file with one on each line. As in pyctcdecode, the default for an
            ARPA file is the words that have a back-off weight, and a binary has no list.
        weights: This model's defaults for `alpha`, `beta`, `unk_score_offset` and `lm_score_boundary`.

    Attributes:
        words: The model's words, in the order of their ids.
        listed: By id, whether a word counts as known. None if there is no list.
    """

    def __init__(self, path: Name, unigrams: Iterable[str] | Name | None = None, **weights: Unpack[Weights]) -> None:
        if unknown := weights.keys() - Weights.__annotations__.keys():
            raise TypeError(f"{min(unknown)} is not a weight of a language model")
        to_native(weights)
        self.path, self.weights = Path(path).absolute(), weights
        self.ngrams = ngram_files.read(path)
        self.listed = self._list(unigrams)

    @classmethod
    def from_pretrained(cls, name_or_folder: Name, **hub: Any) -> Self:
        """The model in a Hub repository or folder that is laid out for `Wav2Vec2ProcessorWithLM`."""
        if (file := pretrained.lm_file(name_or_folder, **hub)) is None:
            raise ValueError(f"{name_or_folder} has no language model in {pretrained.LM_FOLDER}/, or it is not at hand")
        return cls._with_its_settings(file)

    @classmethod
    def find(cls, name_or_folder: Name, **hub: Any) -> Self | None:
        """As `from_pretrained`, for a checkpoint that may have none."""
        try:
            if file := pretrained.lm_file(name_or_folder, **hub):
                return cls._with_its_settings(file)
        except ValueError as error:
            raise ValueError(f"{error} (to do without this language model, pass lm=False or --no-lm)") from None
        # Offline, a file that is not in the cache looks like one that does not exist.
        if pretrained.claims_lm(name_or_folder, **hub):
            message = f"{name_or_folder} was saved with a language model, but it cannot be found or fetched"
            warnings.warn(message, stacklevel=2)
        return None

    @classmethod
    def of(cls, source: "LanguageModel | Name | bool | None", **hub: Any) -> "LanguageModel | None":
        """What an `lm` argument means. A missing file is not looked for on the Hub.

        Args:
            hub: Those of the checkpoint, whose `revision` says nothing about another repository.
        """
        if source is None or source is False:
            return None
        if isinstance(source, LanguageModel):
            return source
        if source is True or source == "":
            raise ValueError(f"lm must be a LanguageModel, a file, a folder or a Hub repository, not {source!r}")
        path = Path(source)
        is_hub_name = isinstance(source, str) and source.count("/") == 1 and not path.parent.exists()
        if path.is_dir() or (is_hub_name and path.suffix.lower() not in pretrained.LM_SUFFIXES):
            return cls.from_pretrained(source, **hub | {"revision": None})
        return cls(source)

    @classmethod
    def _with_its_settings(cls, file: Path) -> Self:
        weights, unigrams = file.with_name(pretrained.WEIGHTS), file.with_name(pretrained.UNIGRAMS)
        return cls(file, unigrams if unigrams.exists() else None, **_read_weights(weights) if weights.exists() else {})

    @property
    def order(self) -> int:
        return self.ngrams.order

    @property
    def words(self) -> list[str]:
        return self.ngrams.words.decode(errors="surrogateescape").split("\n")[:-1]

    def ordinary_lines(self) -> str:
        """The words in the order of their ids, a line each, with the lines of the marks left empty."""
        return self.ngrams.ordinary_lines().decode(errors="surrogateescape")

    def score(self, sentence: str, bos: bool = True, eos: bool = True) -> float:
        """The log10 probability of words as the model spells them, with no weights: what `kenlm.Model.score` gives."""
        return sum(self.ngrams.score([self._ids.get(word, 0) for word in sentence.split()], bos, eos))

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in reversed(list(enumerate(self.words)))}

    def _list(self, unigrams: Iterable[str] | Name | None) -> np.ndarray | None:
        if unigrams is None:
            return np.frombuffer(flags, bool).copy() if (flags := self.ngrams.default_list()) else None
        if isinstance(unigrams, str | os.PathLike):
            unigrams = pretrained.read_text(Path(unigrams)).split("\n")
        if not (wanted := {line.strip() for line in unigrams} - {"", *MARKS}):
            return None
        words = self.words
        # A unigram that the model does not have as it stands matches in any case.
        folded = {word.casefold() for word in wanted.difference(words)}
        listed = np.array([word in wanted or word.casefold() in folded for word in words])
        if not listed.any():
            raise ValueError(f"none of the unigrams, such as {min(wanted)!r}, is a word of {self.path}")
        return listed

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The n-grams never change and may be gigabytes, so copies share them."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), weights=self.weights.copy())
        return copy

    def __getstate__(self) -> tuple[Path, np.ndarray | None, Weights, list[int]]:
        """The n-grams are read again from their file."""
        return self.path, self.listed, self.weights, self.ngrams.counts

    def __setstate__(self, state: tuple[Path, np.ndarray | None, Weights, list[int]]) -> None:
        self.path, self.listed, self.weights, counts = state
        self.ngrams = ngram_files.read(self.path)
        if self.ngrams.counts != counts:
            raise ValueError(f"{self.path} has changed since this language model was pickled")

    def __repr__(self) -> str:
        return f"LanguageModel({str(self.path)!r}, order={self.order})"


def _read_weights(path: Path) -> Any:
    text = pretrained.read_text(path)
    try:
        if not isinstance(saved := json.loads(text), dict):
            raise ValueError("must be a JSON object")
        weights = {_ATTRIBUTES[name]: value for name, value in saved.items()}
        to_native(weights)
    except KeyError as error:
        raise ValueError(f"{path}: {error} is none of {', '.join(_ATTRIBUTES)}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return weights
