"""`CTCDecoder`: a vocabulary, and the ways to decode logits with it."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..packing import Layout, Lengths
from .tokenizer import describe
from .transcript import Transcript
from .vocabulary import Vocabulary

FRAME_SECONDS = 0.02
"""Wav2Vec2's 320 samples at 16 kHz."""


class CTCDecoder:
    """Turns CTC logits into transcripts.

    Every token but the blank is written as its label, `<s>`, `</s>` and `<unk>` too, as transformers' tokenizers do.

    Args:
        labels: Each token's text, in the order of the logits. Subwords may be marked with "▁" or with "##".
        blank: The index of the blank.
        word_delimiter: The label that ends a word. A space always does.
        frame_seconds: The time from one frame to the next.
        spare: Labels at the end for which the model may have no logits, beside those of the form `<x>` or `[x]`.
        tidy: Applied to each text and each word.
    """

    def __init__(
        self,
        labels: Sequence[str],
        blank: int = 0,
        *,
        word_delimiter: str | None = "|",
        frame_seconds: float = FRAME_SECONDS,
        spare: Collection[str] = (),
        tidy: Callable[[str], str] | None = None,
    ) -> None:
        self.vocabulary = Vocabulary(labels, blank, word_delimiter, spare, tidy)
        self.frame_seconds = frame_seconds

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, *, frame_seconds: float = FRAME_SECONDS) -> Self:
        """A decoder that writes what `tokenizer.batch_decode` would, in the tokenizer's present language.

        The pad token is the blank. A processor serves as well as its tokenizer.
        """
        return cls(**describe(tokenizer), frame_seconds=frame_seconds)

    def greedy(self, logits: Tensor | np.ndarray, lengths: Lengths | Layout | None = None) -> list[Transcript]:
        """The most likely token of each frame, collapsed: one transcript per clip.

        Args:
            logits: `[clips, frames, tokens]`, or packed `[frames, tokens]`. Log-probabilities serve as well.
            lengths: The frames in each clip, by default all. For packed logits, their layout.
        """
        if not isinstance(logits, Tensor):
            # PyTorch takes neither read-only arrays nor negative strides.
            logits = torch.from_numpy(np.require(logits, requirements=["C", "W"]))
        if logits.dim() > 1 and logits.is_floating_point():
            self.vocabulary.check(logits.shape[-1])
        runs = ops.greedy(logits, lengths, self.vocabulary.blank)
        return [
            Transcript(text, partial(self.vocabulary.words, runs, clip, self.frame_seconds))
            for clip, text in enumerate(self.vocabulary.texts(runs))
        ]
