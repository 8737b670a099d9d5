"""`Transcriber`: load, batch, run the model, decode."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor
from transformers import Wav2Vec2ForCTC

from ..ctc import CTCDecoder, LanguageModel, Transcript
from ..ctc.beam import joined
from ..ctc.pretrained import Name
from ..integrations.packed_ctc import input_device, packed_logits
from ..integrations.stages import conv_geometry, samples_per_output
from ..ops import NonFiniteLogits
from ..packing import Layout
from . import batching, checkpoints
from .sources import AudioError, Clip, Source, load

CPU_BATCH_FRAMES = 2048
GPU_BATCH_FRAMES = 32768
FULL_HISTORY_FRAMES = 3000
"""Later in a clip, variants of words long past would fill the beam and leave no room for the present ones."""
_ONE_SOURCE = (str, os.PathLike, np.ndarray, Tensor)


class Transcriber:
    """Audio files and arrays in, transcripts out. Each clip gets the text that it would get alone.

    Args:
        model: A `Wav2Vec2ForCTC`, on its device and in its dtype. It need not be swapped, and runs in eval mode.
        processor: Its processor, which has a `feature_extractor` and a `tokenizer`.
        batch_frames: How many of the encoder's frames, usually 50 a second, go through the model together. This sets
            the memory in use. A longer clip goes alone.
        lm: A `LanguageModel`, its file, or a folder or Hub repository that has one.
        beam_width, hotwords: As in `CTCDecoder.beam`. With neither, and no `lm`, decoding is greedy.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        window: float | None = None,
        batch_frames: int | None = None,
        lm: LanguageModel | Name | None = None,
        beam_width: int | None = None,
        hotwords: Iterable[str] | None = None,
    ) -> None:
        if not isinstance(model, Wav2Vec2ForCTC):
            raise TypeError(f"the model must be a Wav2Vec2ForCTC, not a {type(model).__name__}")
        if batch_frames is not None and batch_frames < 1:
            raise ValueError(f"batch_frames must be positive, not {batch_frames}")
        self.model = model
        on_gpu = input_device(model).type == "cuda"
        self.batch_frames = batch_frames or (GPU_BATCH_FRAMES if on_gpu else CPU_BATCH_FRAMES)
        self.sampling_rate: int = processor.feature_extractor.sampling_rate
        self._normalize = processor.feature_extractor.do_normalize
        self._hop = math.prod(conv_geometry(model.wav2vec2)[1])
        frame_seconds = samples_per_output(model.wav2vec2) / self.sampling_rate
        self.decoder = CTCDecoder.from_tokenizer(processor.tokenizer, lm, frame_seconds=frame_seconds)
        self.beam_width, self.hotwords = beam_width, joined(hotwords)
        # Whatever is wrong with the vocabulary or the options shows now, before any audio is read.
        self._decode(torch.empty(0, 0, model.config.vocab_size, device="cpu"))

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: Name,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        target_lang: str | None = None,
        window: float | None = None,
        batch_frames: int | None = None,
        lm: LanguageModel | Name | bool | None = True,
        beam_width: int | None = None,
        hotwords: Iterable[str] | None = None,
        **hub: Any,
    ) -> Self:
        """Load a checkpoint from the Hugging Face Hub or a folder.

        Args:
            device: By default, the GPU if there is one.
            dtype: By default, float16 on a GPU and float32 on the CPU.
            target_lang: The language of an MMS checkpoint, such as "fra".
            lm: True for the checkpoint's own language model if it has one, False for none, or another.
            hub: For transformers: `revision`, `cache_dir`, `token`, `local_files_only`.
        """
        where = checkpoints.placement(device, dtype)
        config = checkpoints.load_config(name_or_folder, **hub)
        model = checkpoints.load_model(Wav2Vec2ForCTC, name_or_folder, config, *where, **hub)
        if target_lang:
            model.load_adapter(target_lang, **hub)
        processor = checkpoints.load_processor(name_or_folder, target_lang, **hub)
        lm = checkpoints.load_own_lm(name_or_folder, target_lang, **hub) if lm is True else LanguageModel.of(lm, **hub)
        return cls(
            model, processor, window=window, batch_frames=batch_frames, lm=lm, beam_width=beam_width, hotwords=hotwords
        )

    @overload
    def __call__(self, audio: Source) -> Transcript: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, audio: Iterable[Source]) -> list[Transcript]: ...
    def __call__(self, audio: Source | Iterable[Source]) -> Transcript | list[Transcript]:
        """The transcript of one path or array, or those of many, in order. Arrays are mono, at `sampling_rate`.

        Raises:
            AudioError: For the first input that cannot be transcribed.
        """
        if isinstance(audio, _ONE_SOURCE):
            return self([audio])[0]
        transcripts = []
        for result in self.each(audio):
            if isinstance(result, AudioError):
                raise result
            transcripts.append(result)
        return transcripts

    def each(
        self,
        audio: Source | Iterable[Source],
        *,
        sampling_rate: int | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> Iterator[Transcript | AudioError]:
        """In order and a batch at a time, each input's transcript or the reason why it has none."""
        sources = [audio] if isinstance(audio, _ONE_SOURCE) else audio
        loaded = (load(source, index, self.sampling_rate) for index, source in enumerate(sources))
        for batch in batching.batches(loaded, self._frames, self.batch_frames):
            clips = [item for item in batch if isinstance(item, Clip)]
            results = iter(self._transcribe(clips))
            if progress:
                progress(sum(len(clip.samples) for clip in clips) / self.sampling_rate)
            yield from (next(results) if isinstance(item, Clip) else item for item in batch)

    def align(
        self,
        audio: Any,
        texts: Any,
        *,
        sampling_rate: int | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> Any:
        """The times of a text's words in one recording, or of each text's in its own.

        For one recording a failure raises `AudioError`. For many, it gives a transcript with `error` and no words.
        """
        if isinstance(audio, _ONE_SOURCE):
            if (result := self.align([audio], [texts])[0]).error:
                raise AudioError(result.error)
            return result
        return [
            self._align(load(source, index, self.sampling_rate), text)
            for index, (source, text) in enumerate(zip(audio, texts, strict=True))
        ]

    @torch.inference_mode()
    def _align(self, clip: Clip | AudioError, text: str) -> Transcript:
        if isinstance(clip, AudioError):
            failed = Transcript(text, tuple)
            failed.error = str(clip)
            return failed
        audio = batching.pack([clip.samples], input_device(self.model))
        if self._normalize:
            batching.normalize_(audio)
        with _in_eval_mode(self.model):
            (result,) = self.decoder.align(*packed_logits(self.model, audio), [text])
        result.error = result.error and f"{clip.name}: {result.error}"
        return result

    def _frames(self, item: Clip | AudioError) -> int:
        """Never zero, so that every batch ends."""
        return 1 + (len(item.samples) // self._hop if isinstance(item, Clip) else 0)

    @torch.inference_mode()
    def _transcribe(self, clips: list[Clip]) -> Iterable[Transcript | AudioError]:
        if not clips:
            return []
        audio = batching.pack([clip.samples for clip in clips], input_device(self.model))
        if self._normalize:
            batching.normalize_(audio)
        with _in_eval_mode(self.model):
            logits, layout = packed_logits(self.model, audio)
        try:
            return self._decode(logits, layout)
        except NonFiniteLogits:
            # NaN stays within its clip all the way here, so sound audio need never be searched for it.
            return [self._decode_alone(*pair) for pair in zip(clips, layout.split(logits), strict=True)]

    def _decode(self, logits: Tensor, layout: Layout | None = None) -> list[Transcript]:
        if self.decoder.lm is None and self.beam_width is None and not self.hotwords:
            return self.decoder.greedy(logits, layout)
        return self.decoder.beam(
            logits, layout, self.beam_width, self.hotwords, prune_history=True, prune_history_from=FULL_HISTORY_FRAMES
        )

    def _decode_alone(self, clip: Clip, logits: Tensor) -> Transcript | AudioError:
        try:
            return self._decode(logits[None])[0]
        except NonFiniteLogits:
            if not clip.samples.isfinite().all():
                return AudioError(f"{clip.name}: the audio holds NaN or infinity")
            advice = "; try bfloat16 or float32" if logits.dtype == torch.float16 else ""
            return AudioError(f"{clip.name}: the model gave NaN or infinity{advice}")


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    """A model that is being trained, as in a `Trainer` callback, is handed back as it was."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
