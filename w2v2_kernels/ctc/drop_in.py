"""Results in the shapes that pyctcdecode and `Wav2Vec2ProcessorWithLM` give them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .beam import Found
from .vocabulary import Vocabulary

_FIELDS = ("text", "logit_score", "lm_score", "word_offsets")


class Beam(NamedTuple):
    """The tuple of pyctcdecode 0.5.0. `lm_score` is the total, and there is no `lm_state` to pass on."""

    text: str
    lm_state: None
    word_frames: list[tuple[str, tuple[int, int]]]
    logit_score: float
    lm_score: float


class Beams(Sequence[Beam]):
    """One clip's beams, best first. Each is made when it is read: callers seldom look past the first."""

    def __init__(self, found: Found, vocabulary: Vocabulary) -> None:
        self._found, self._vocabulary = found, vocabulary

    def __len__(self) -> int:
        return len(self._found.scores)

    def __getitem__(self, index: Any) -> Any:
        result = range(len(self))[index]
        if isinstance(result, range):
            return [self[one] for one in result]
        frames = _word_frames(self._found, self._vocabulary, result)
        return Beam(" ".join(word for word, _ in frames), None, frames, *self._found.scores[result].tolist())

    def __repr__(self) -> str:
        return repr(self[:])


class Decoded(dict[str, Any]):
    """Read by attribute, key or position, like transformers' outputs. A field that was not asked for is None."""

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def decoded(found: Found, vocabulary: Vocabulary, n_best: int, with_offsets: bool) -> Decoded:
    """Each field has an item for each clip. If `n_best` is not 1, that item is a list."""
    columns = [list(map(vocabulary.mark_unknown, vocabulary.texts(found.runs, squeeze=True))), *found.scores.T.tolist()]
    if with_offsets:
        frames = (_word_frames(found, vocabulary, result) for result in range(len(found.scores)))
        columns.append(
            [[{"word": word, "start_offset": start, "end_offset": end} for word, (start, end) in one] for one in frames]
        )
    if n_best != 1:
        clips = list(map(slice, found.offsets, found.offsets[1:]))
        columns = [[column[clip] for clip in clips] for column in columns]
    return Decoded(zip(_FIELDS, columns, strict=False))


def _word_frames(found: Found, vocabulary: Vocabulary, result: int) -> list[tuple[str, tuple[int, int]]]:
    words, starts, ends, _ = vocabulary.word_spans(found.runs, result)
    return list(zip(map(vocabulary.mark_unknown, words), zip(starts, ends, strict=True), strict=True))
