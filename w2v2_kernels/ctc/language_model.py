"""`LanguageModel`: n-grams, the list of words that count as known, and the weights that suit them."""

import json
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from . import ngram_files, pretrained
from .options import Weights, to_native
from .pretrained import Name

MARKS = ("<unk>", "<s>", "</s>")
_SUFFIXES = (".arpa", ".bin", ".binary", ".gz", ".klm")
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
        if (model := cls.find(name_or_folder, **hub)) is None:
            raise ValueError(f"{name_or_folder} has no language model: there is no {pretrained.LM_FOLDER} folder")
        return model

    @classmethod
    def find(cls, name_or_folder: Name, **hub: Any) -> Self | None:
        """As `from_pretrained`, for a checkpoint that may have none."""
        if (folder := pretrained.lm_folder(name_or_folder, **hub)) is None:
            return None
        files = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != ".")
        if len(files) != 1:
            raise ValueError(f"{folder} must hold one ARPA file or KenLM binary, not {[path.name for path in files]}")
        attributes, unigrams = folder / "attrs.json", folder / "unigrams.txt"
        weights = _read_weights(attributes) if attributes.exists() else {}
        return cls(files[0], unigrams if unigrams.exists() else None, **weights)

    @classmethod
    def of(cls, source: "LanguageModel | Name") -> "LanguageModel":
        """What an `lm` argument means. A missing file is not looked for on the Hub."""
        if isinstance(source, LanguageModel):
            return source
        path = Path(source)
        is_hub_name = isinstance(source, str) and source.count("/") == 1 and not path.parent.exists()
        if path.is_dir() or (is_hub_name and path.suffix.lower() not in _SUFFIXES):
            return cls.from_pretrained(source)
        return cls(source)

    @property
    def order(self) -> int:
        return self.ngrams.order

    @property
    def words(self) -> list[str]:
        return self.ngrams.words.decode(errors="surrogateescape").split("\n")[:-1]

    def score(self, sentence: str, bos: bool = True, eos: bool = True) -> float:
        """The log10 probability of words as the model spells them, with no weights: what `kenlm.Model.score` gives."""
        return sum(self.ngrams.score([self._ids.get(word, 0) for word in sentence.split()], bos, eos))

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in reversed(list(enumerate(self.words)))}

    def _list(self, unigrams: Iterable[str] | Name | None) -> np.ndarray | None:
        if unigrams is None:
            listed = self.ngrams.has_backoff.astype(bool)
            return listed if listed.any() else None
        lines = (
            pretrained.read_text(Path(unigrams)).split("\n") if isinstance(unigrams, str | os.PathLike) else unigrams
        )
        if not (wanted := {line.strip().lower() for line in lines} - {""}):
            return None
        listed = np.array([word.lower() in wanted and word not in MARKS for word in self.words])
        if not listed.any():
            raise ValueError(f"none of the unigrams, such as {min(wanted)!r}, is a word of {self.path}")
        return listed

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
        weights = {_ATTRIBUTES[name]: value for name, value in json.loads(text).items()}
        to_native(weights)
    except KeyError as error:
        raise ValueError(f"{path}: {error} is none of {', '.join(_ATTRIBUTES)}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return weights
