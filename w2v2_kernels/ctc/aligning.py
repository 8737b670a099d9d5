"""Forced alignment: from texts and logits to transcripts."""

from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np
from torch import Tensor

from ..ops.align import MAX_FRAMES, PADDED
from .paths import best_paths
from .timing import Pieces, Timing
from .transcript import Transcript
from .vocabulary import Vocabulary
from .writing import LABEL_BYTES, Script, Unwritable, Writer

_NO_SCRIPT = Script([], [], b"")


def align(
    vocabulary: Vocabulary, logits: Tensor, lengths: tuple[int, ...], texts: Iterable[str], frame_seconds: float
) -> list[Transcript]:
    texts, frames = checked_texts(texts), np.array(lengths, np.int64)
    check_count(texts, len(lengths))
    writer, pieces = _prepared(vocabulary, logits.shape[-1])
    scripts, errors = [_NO_SCRIPT] * len(texts), {}
    for clip, text in enumerate(texts):
        if lengths[clip] > MAX_FRAMES:
            errors[clip] = f"the clip has {lengths[clip]} frames, and the limit for alignment is {MAX_FRAMES}"
            continue
        try:
            scripts[clip] = writer.script(text)
        except Unwritable as error:
            errors[clip] = str(error)

    needed = _fewest_frames(*_joined(scripts))
    for clip in (needed > frames).nonzero()[0].tolist():
        scripts[clip], errors[clip] = _NO_SCRIPT, _too_long(needed[clip], frames[clip])
    labels, counts = _joined(scripts)
    paths = best_paths(logits, frames, labels, counts, vocabulary.blank)
    if (padded := (paths.heard == PADDED).nonzero()[0]).size:
        real = frames - np.diff(padded.searchsorted(frames.cumsum()), prepend=0)
        errors |= {clip: _too_long(needed[clip], real[clip]) for clip in (needed > real).nonzero()[0].tolist()}

    timing = Timing(pieces, scripts, len(writer.delimiter), labels, counts, frames, paths, frame_seconds)
    transcripts = [
        Transcript(text, partial(timing.words, clip), find_characters=partial(timing.characters, clip))
        for clip, text in enumerate(texts)
    ]
    for clip, reason in errors.items():
        transcripts[clip] = unaligned(texts[clip], reason)
    return transcripts


def unaligned(text: str, reason: str) -> Transcript:
    transcript = Transcript(text, tuple)
    transcript.error = reason
    return transcript


@lru_cache(maxsize=8)
def _prepared(vocabulary: Vocabulary, tokens: int) -> tuple[Writer, Pieces]:
    return Writer(vocabulary, tokens), Pieces.of(vocabulary, tokens)


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("texts must be a list with a string for each clip, not one string")
    texts = list(texts)
    for clip, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"the text of clip {clip} must be a string, not {type(text).__name__}")
    return texts


def check_count(texts: list[str], clips: int | str) -> None:
    if len(texts) != clips:
        raise ValueError(f"there are {len(texts)} texts for {clips} clips")


def _joined(scripts: list[Script]) -> tuple[np.ndarray, np.ndarray]:
    labels = [script.labels for script in scripts]
    return np.frombuffer(b"".join(labels), np.int32), np.fromiter(map(len, labels), np.int64) // LABEL_BYTES


def _fewest_frames(labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A frame for each label, and one for the blank between equal neighbours."""
    repeats, ends = (labels[1:] == labels[:-1]).nonzero()[0] + 1, counts.cumsum()
    return counts + (repeats.searchsorted(ends) - repeats.searchsorted(ends - counts, side="right")).clip(0)


def _too_long(needed: int, frames: int) -> str:
    return f"the text is too long for its audio: it needs {needed} frames, and there are {frames}"
