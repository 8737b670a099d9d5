"""`CTCDecoder`: a vocabulary, a language model if there is one, and the ways to decode logits with them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from .. import ops
from ..ops.logits import check_logits, frame_counts
from ..packing import Layout, Lengths
from . import aligning, drop_in, pretrained
from .arrays import Array, as_lengths, as_tensor, is_array
from .beam import BeamSearch, BeamStream, Found, joined
from .language_model import LanguageModel
from .options import BeamOptions, to_native
from .pretrained import Name
from .stream import GreedyStream, Stream
from .tokenizer import describe, load_tokenizer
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
        lm: For beam search: a `LanguageModel`, its file, or a folder or Hub repository that has one.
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
        lm: LanguageModel | Name | None = None,
        word_delimiter: str | None = "|",
        frame_seconds: float = FRAME_SECONDS,
        spare: Collection[str] = (),
        tidy: Callable[[str], str] | None = None,
    ) -> None:
        self.vocabulary = Vocabulary(labels, blank, word_delimiter, spare, tidy)
        self.frame_seconds = frame_seconds
        self._lm = LanguageModel.of(lm)
        if self._lm:
            self._search = BeamSearch(self.vocabulary, self._lm)  # Now, so that a model that does not fit is refused.

    @classmethod
    def from_tokenizer(
        cls, tokenizer: Any, lm: LanguageModel | Name | None = None, *, frame_seconds: float = FRAME_SECONDS
    ) -> Self:
        """A decoder that writes what `tokenizer.batch_decode` would, in the tokenizer's present language.

        The pad token is the blank. A processor serves as well as its tokenizer.
        """
        return cls(**describe(tokenizer), lm=lm, frame_seconds=frame_seconds)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: Name,
        lm: LanguageModel | Name | bool = True,
        *,
        frame_seconds: float = FRAME_SECONDS,
        **hub: Any,
    ) -> Self:
        """The decoder of a checkpoint on the Hub or in a folder: its `alphabet.json`, or else its tokenizer.

        Args:
            lm: True for the checkpoint's own language model if it has one, False for none, or another.
            hub: `revision`, `cache_dir`, `token`, `local_files_only`.
        """
        labels = pretrained.alphabet(name_or_folder, **hub)
        if labels is None:
            arguments = describe(load_tokenizer(name_or_folder, **hub))
        else:
            arguments = {"labels": labels, "blank": labels.index(""), "word_delimiter": " "}
        chosen = LanguageModel.find(name_or_folder, **hub) if lm is True else LanguageModel.of(lm, **hub)
        return cls(**arguments, lm=chosen, frame_seconds=frame_seconds)

    @property
    def lm(self) -> LanguageModel | None:
        return self._lm

    def greedy(self, logits: Array, lengths: Lengths | Array | Layout | None = None) -> list[Transcript]:
        """The most likely token of each frame, collapsed: one transcript per clip.

        Args:
            logits: `[clips, frames, tokens]`, or packed `[frames, tokens]`. Log-probabilities serve as well.
            lengths: The frames in each clip, by default all. For packed logits, their layout.
        """
        runs = ops.greedy(self._tensor(logits), as_lengths(lengths), self.vocabulary.blank)
        return self.vocabulary.transcripts(runs, self.frame_seconds)

    def beam(
        self,
        logits: Array,
        lengths: Lengths | Array | Layout | None = None,
        beam_width: int | None = None,
        hotwords: Iterable[str] | None = None,
        n_best: int = 1,
        **options: Unpack[BeamOptions],
    ) -> list[Transcript]:
        """Prefix beam search, with the language model if there is one: the best transcript of each clip.

        Args:
            logits, lengths: As for `greedy`. Probabilities serve as well.
            beam_width: By default 100, and at most 4,096.
            hotwords: Words or phrases to favour.
            n_best: Each transcript gets up to `n_best - 1` runners-up as its `alternatives`.
            options: pyctcdecode's, with its defaults or the language model's; `backend`; `threads`.
        """
        logits, counts = self._counted(logits, lengths)
        found = self._search(logits, counts, hotwords, beam_width=beam_width, n_best=n_best, **options)
        return found.transcripts(self.vocabulary, self.frame_seconds)

    def stream(
        self,
        beam_width: int | None = None,
        hotwords: Iterable[str] | None = None,
        n_best: int = 1,
        *,
        greedy: bool = False,
        **options: Unpack[BeamOptions],
    ) -> Stream:
        """Decode one recording whose logits arrive in pieces, to what `beam` would give for the whole of it.

        Args:
            greedy: Decode as `greedy` does, which takes no other argument.
            others: As for `beam`. The search runs in the thread that feeds it, whatever `backend` and `threads` say.
        """
        decoding: GreedyStream | BeamStream
        if not greedy:
            decoding = self._search.stream(hotwords, beam_width=beam_width, n_best=n_best, **options)
        elif n_best != 1 or joined(hotwords) or any(value is not None for value in (beam_width, *options.values())):
            raise ValueError("greedy decoding takes none of the options of beam search")
        else:
            decoding = GreedyStream(self.vocabulary.blank)
        return Stream(decoding, self._checked_clip, self.vocabulary, self.frame_seconds)

    def align(self, logits: Array, lengths: Lengths | Array | Layout | None, texts: Iterable[str]) -> list[Transcript]:
        """The times of each clip's known text, on the likeliest path that spells it.

        A text that cannot be aligned gives a transcript with an `error` and no words.

        Args:
            logits, lengths: As for `greedy`.
            texts: One for each clip, as people write it. Its words are what white space separates.
        """
        return aligning.align(self.vocabulary, *self._counted(logits, lengths), texts, self.frame_seconds)

    def batch_decode(
        self,
        logits: Array | Sequence[Array],
        pool: object = None,
        num_processes: int | None = None,
        beam_width: int | None = None,
        beam_prune_logp: float | None = None,
        token_min_logp: float | None = None,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        unk_score_offset: float | None = None,
        lm_score_boundary: bool | None = None,
        output_word_offsets: bool = False,
        n_best: int = 1,
        **options: Any,
    ) -> drop_in.Decoded:
        """As in `Wav2Vec2ProcessorWithLM`. Threads do the work, `num_processes` of them, and `pool` is not used."""
        found = self._as_pyctcdecode(
            logits,
            beam_width,
            n_best,
            beam_prune_logp=beam_prune_logp,
            token_min_logp=token_min_logp,
            hotwords=hotwords,
            hotword_weight=hotword_weight,
            alpha=alpha,
            beta=beta,
            unk_score_offset=unk_score_offset,
            lm_score_boundary=lm_score_boundary,
            **{"threads": num_processes} | options,
        )
        return drop_in.decoded(found, self.vocabulary, n_best, output_word_offsets)

    def decode(self, logits: Array, *arguments: Any, **options: Any) -> drop_in.Decoded:
        """`batch_decode` for one clip's `[frames, tokens]`, with its arguments from `beam_width` on."""
        fields = self.batch_decode([logits], None, None, *arguments, **options)
        return drop_in.Decoded({name: items[0] for name, items in fields.items()})

    def decode_beams(
        self,
        logits: Array,
        beam_width: int | None = None,
        beam_prune_logp: float | None = None,
        token_min_logp: float | None = None,
        prune_history: bool | None = None,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float | None = None,
        **options: Any,
    ) -> drop_in.Beams:
        """pyctcdecode's method, which the speech pipeline calls: all the beams of one clip's `[frames, tokens]`."""
        found = self._as_pyctcdecode(
            [logits],
            beam_width,
            None,
            beam_prune_logp=beam_prune_logp,
            token_min_logp=token_min_logp,
            prune_history=prune_history,
            hotwords=hotwords,
            hotword_weight=hotword_weight,
            **options,
        )
        return drop_in.Beams(found, self.vocabulary)

    def _as_pyctcdecode(self, logits: Any, beam_width: int | None, n_best: int | None, **options: Any) -> Found:
        if is_array(logits):
            rows, counts = self._counted(logits, None)
        else:
            clips = [self._checked_clip(clip) for clip in logits]
            counts = tuple(map(len, clips))
            rows = clips[0] if len(clips) == 1 else torch.cat(clips or [torch.empty(0, len(self.vocabulary.labels))])
        width = to_native({"beam_width": beam_width}).beam_width
        n_best = width if n_best is None else min(n_best, width)
        return self._search(rows, counts, beam_width=width, n_best=n_best, worst_alignment=True, **options)

    def _checked_clip(self, logits: Array) -> Tensor:
        if (logits := as_tensor(logits)).dim() != 2:
            raise ValueError(f"one clip's logits must be [frames, tokens], not {tuple(logits.shape)}")
        return self._counted(logits[None], None)[0][0]

    def _counted(self, logits: Array, lengths: Lengths | Array | Layout | None) -> tuple[Tensor, tuple[int, ...]]:
        """The logits, checked, and each clip's frames."""
        logits, lengths = self._tensor(logits), as_lengths(lengths)
        check_logits(logits, lengths, self.vocabulary.blank)
        return logits, frame_counts(logits, lengths)

    def _tensor(self, logits: Array) -> Tensor:
        """Known to go with the vocabulary, unless `check_logits` would refuse it."""
        logits = as_tensor(logits)
        if logits.dim() > 1 and logits.is_floating_point():
            self.vocabulary.check(logits.shape[-1])
        return logits

    @cached_property
    def _search(self) -> BeamSearch:
        return BeamSearch(self.vocabulary, self._lm)

    def __getstate__(self) -> dict[str, Any]:
        """The native tables are made again on first use."""
        return {name: value for name, value in vars(self).items() if name != "_search"}
