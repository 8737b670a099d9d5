"""What becomes of logits: transcripts by greedy decoding, by beam search or by alignment."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..ctc import CTCDecoder, Transcript
from ..packing import Layout

FULL_HISTORY_FRAMES = 3000
"""Later in a clip, variants of words long past would fill the beam and leave no room for the present ones."""


class Stream(Protocol):
    def feed(self, logits: Tensor) -> None: ...
    def finish(self) -> Transcript: ...


class Decoding(NamedTuple):
    """
    Attributes:
        whole: For the packed logits of whole recordings, their layout, and their indices among the inputs.
        stream: For the recording of this index, whose logits come in pieces on the host.
    """

    decoder: CTCDecoder
    whole: Callable[[Tensor, Layout, list[int]], list[Transcript]]
    stream: Callable[[int], Stream]

    def pause(self, frames: int, tokens: int) -> Tensor:
        """Logits in which nothing is said, and a word that was under way ends."""
        vocabulary = self.decoder.vocabulary
        pieces = vocabulary.scored_pieces()[:tokens]
        best = torch.full((frames, 1), vocabulary.blank, device="cpu")
        if " " in pieces:
            best[frames // 2 : frames // 2 + 1] = pieces.index(" ")
        return torch.zeros(frames, tokens, dtype=torch.float32, device="cpu").scatter_(1, best, 50.0)


def transcribing(decoder: CTCDecoder, beam_width: int | None, hotwords: str) -> Decoding:
    if decoder.lm is None and beam_width is None and not hotwords:
        return Decoding(
            decoder, lambda logits, layout, _: decoder.greedy(logits, layout), lambda _: decoder.stream(greedy=True)
        )
    options: dict[str, Any] = {"beam_width": beam_width, "hotwords": hotwords}
    options |= {"prune_history": True, "prune_history_from": FULL_HISTORY_FRAMES}
    return Decoding(
        decoder, lambda logits, layout, _: decoder.beam(logits, layout, **options), lambda _: decoder.stream(**options)
    )


def aligning(decoder: CTCDecoder, texts: Sequence[str], device: torch.device) -> Decoding:
    def whole(logits: Tensor, layout: Layout, indices: list[int]) -> list[Transcript]:
        return decoder.align(logits, layout, [texts[index] for index in indices])

    def alone(index: int, logits: Tensor) -> Transcript:
        return whole(logits.to(device), Layout([len(logits)], device), [index])[0]

    return Decoding(decoder, whole, lambda index: _Gathering(partial(alone, index)))


class _Gathering:
    """A stream for what needs all of a recording's logits at once."""

    def __init__(self, decode: Callable[[Tensor], Transcript]) -> None:
        self._decode = decode
        self._pieces: list[Tensor] = []

    def feed(self, logits: Tensor) -> None:
        self._pieces.append(logits)

    def finish(self) -> Transcript:
        return self._decode(torch.cat(self._pieces))
