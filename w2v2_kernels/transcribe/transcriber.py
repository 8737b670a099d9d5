"""`Transcriber`: read, batch, run the model, decode."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor

from ..ctc import CTCDecoder, LanguageModel, Transcript
from ..ctc.aligning import checked_texts
from ..ctc.beam import joined
from ..ctc.pretrained import Name
from ..integrations.families import CTC_MODELS, base_of
from ..integrations.graphs import Graphs
from ..integrations.packed_ctc import input_device, packed_logits
from ..integrations.stages import conv_geometry, samples_per_output
from ..ops.normalize import normalize_
from ..packing import Audio, Layout
from . import aligning, batching, checkpoints, decoding, reading, sources
from .pipeline import Model, Pipeline
from .sources import AudioError, Source
from .windows import Cutter, Window

CPU_BATCH_FRAMES = 2048
GPU_BATCH_FRAMES = 32768
GPU_THREADS = 8
"""That decode audio. They hold the GIL between packets, and more would keep it from the thread that launches."""
_COST_OF_A_CLIP = 8
"""In frames, at the least, so that every batch ends and its tables stay small."""

Progress = Callable[[float], object]


class Transcriber:
    """Audio files and arrays in, transcripts out. Each clip gets the text that it would get alone.

    Args:
        model: A `Wav2Vec2ForCTC` or its like in a related family. It need not be swapped, and runs in eval mode.
        processor: Its processor, which has a `feature_extractor` and a `tokenizer`.
        window: The most seconds that the model hears at once. A longer recording runs in overlapping windows. By
            default a clip of up to 35 s runs whole, and a longer one in windows of 10 s.
        batch_frames: How many of the encoder's frames, usually 50 a second, go through the model together. This sets
            the memory in use. A longer window goes alone.
        lm: A `LanguageModel`, its file, or a folder or Hub repository that has one.
        beam_width, hotwords: As in `CTCDecoder.beam`. With neither, and no `lm`, decoding is greedy.
        cuda_graphs: On a GPU, replay small batches from CUDA graphs.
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
        cuda_graphs: bool = True,
    ) -> None:
        self.model, self._graphs = model, Graphs() if cuda_graphs else None
        if not isinstance(model, CTC_MODELS):
            raise TypeError(f"the model must be a Wav2Vec2ForCTC or its like, not a {type(model).__name__}")
        if batch_frames is not None and batch_frames < 1:
            raise ValueError(f"batch_frames must be positive, not {batch_frames}")
        on_gpu = input_device(model).type == "cuda"
        self.batch_frames = batch_frames or (GPU_BATCH_FRAMES if on_gpu else CPU_BATCH_FRAMES)
        self.sampling_rate: int = processor.feature_extractor.sampling_rate
        self._normalize = processor.feature_extractor.do_normalize
        self._hop = math.prod(conv_geometry(base_of(model))[1])
        output_hop = samples_per_output(base_of(model))
        self._cutter = Cutter.of(window, self.sampling_rate, output_hop)
        self.decoder = CTCDecoder.from_tokenizer(processor.tokenizer, lm, frame_seconds=output_hop / self.sampling_rate)
        self.beam_width, self.hotwords = beam_width, joined(hotwords)
        # Whatever is wrong with the vocabulary or the options shows now, before any audio is read.
        nothing = torch.empty(0, self.model.config.vocab_size, device="cpu")
        self._transcribing().whole(nothing, Layout([], "cpu"), [])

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
        cuda_graphs: bool = True,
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
        # The weights may be a long download. The window is checked again with the model's own rate and adapter.
        Cutter.of(window, 16_000, math.prod(config.conv_stride))
        if target_lang:
            checkpoints.check_language(name_or_folder, config, target_lang, **hub)
        model = checkpoints.load_model("ForCTC", name_or_folder, config, *where, **hub)
        if target_lang:
            model.load_adapter(target_lang, **hub)
        processor = checkpoints.load_processor(name_or_folder, target_lang, **hub)
        lm = checkpoints.load_own_lm(name_or_folder, target_lang, **hub) if lm is True else LanguageModel.of(lm, **hub)
        options: dict[str, Any] = {"lm": lm, "beam_width": beam_width, "hotwords": hotwords}
        return cls(model, processor, window=window, batch_frames=batch_frames, cuda_graphs=cuda_graphs, **options)

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, audio: Source, *, sampling_rate: int | None = None, progress: Progress | None = None
    ) -> Transcript: ...
    @overload
    def __call__(
        self, audio: Iterable[Source], *, sampling_rate: int | None = None, progress: Progress | None = None
    ) -> list[Transcript]: ...
    def __call__(self, audio: Any, *, sampling_rate: int | None = None, progress: Progress | None = None) -> Any:
        """The transcript of one source, or those of many, in order.

        Args:
            audio: A path, an encoded file's bytes, an array, a dictionary of `datasets`, or an iterable of those.
            sampling_rate: That of arrays which do not say. By default, the model's.
            progress: Called with the seconds of each further piece of audio that is done.

        Raises:
            AudioError: For the first input that cannot be transcribed.
        """
        one = sources.is_one(audio)
        transcripts = []
        with closing(self._run([audio] if one else audio, self._transcribing(), sampling_rate, progress)) as done:
            for result in done:
                if isinstance(result, AudioError):
                    raise result
                transcripts.append(result)
        return transcripts[0] if one else transcripts

    def each(
        self, audio: Source | Iterable[Source], *, sampling_rate: int | None = None, progress: Progress | None = None
    ) -> Generator[Transcript | AudioError, None, None]:
        """In order and as they finish, each input's transcript or the reason why it has none.

        What the iterable raises, or an interrupt, comes after the results that were finished by then. So does an
        interrupt that the caller passes to `throw`.
        """
        many: Any = [audio] if sources.is_one(audio) else audio
        yield from self._run(many, self._transcribing(), sampling_rate, progress, eager=True)

    @overload
    def align(  # type: ignore[overload-overlap]
        self, audio: Source, texts: str, *, sampling_rate: int | None = None, progress: Progress | None = None
    ) -> Transcript: ...
    @overload
    def align(
        self,
        audio: Iterable[Source],
        texts: Iterable[str],
        *,
        sampling_rate: int | None = None,
        progress: Progress | None = None,
    ) -> list[Transcript]: ...
    def align(
        self, audio: Any, texts: Any, *, sampling_rate: int | None = None, progress: Progress | None = None
    ) -> Any:
        """The times of a text's words in one recording, or of each text's in its own.

        Among many, one that fails gives a transcript with an `error` and no words, and the others are still done.

        Raises:
            AudioError: If one recording is given, and it cannot be read or its text cannot be aligned.
        """
        one = sources.is_one(audio)
        if one != isinstance(texts, str):
            raise TypeError("pass one recording and one string, or an iterable of each")
        audio, texts = ([audio], [texts]) if one else (audio, checked_texts(texts))
        task = decoding.aligning(self.decoder, texts, input_device(self.model))
        with closing(self._run(aligning.one_for_each(audio, texts), task, sampling_rate, progress)) as done:
            transcripts = [aligning.transcript(result, texts[at]) for at, result in enumerate(done)]
        if one and transcripts[0].error:
            raise AudioError(transcripts[0].error)
        return transcripts[0] if one else transcripts

    def _transcribing(self) -> decoding.Decoding:
        return decoding.transcribing(self.decoder, self.beam_width, self.hotwords)

    def _run(
        self,
        audio: Iterable[Source],
        task: decoding.Decoding,
        given_rate: int | None,
        progress: Progress | None,
        *,
        eager: bool = False,
    ) -> Generator[Transcript | AudioError, None, None]:
        """With `eager`, the caller sees each result as it comes."""
        rate, device = self.sampling_rate, input_device(self.model)
        given = None if given_rate is None else sources.check_rate(given_rate)
        stored = isinstance(audio, list | tuple | np.ndarray)
        # A generator may fill the same buffer or temporary file again, and we read ahead.
        recordings = (sources.recording(one, at, rate, given, copy=not stored) for at, one in enumerate(audio))
        # On the CPU one thread is far ahead of the model.
        threads = 1 if device.type == "cpu" else min(GPU_THREADS, os.cpu_count() or 1)
        limits = reading.Limits(threads, self.batch_frames * self._hop)
        with closing(reading.read(recordings, self._cutter, limits, prompt=eager and not stored)) as windows:
            batches = batching.batches(windows, self._frames, self.batch_frames)
            yield from Pipeline(Model(self._logits, device, rate), task, progress).run(batches)

    def _frames(self, window: Window) -> int:
        return max(_COST_OF_A_CLIP, 1 + len(window.samples) // self._hop)

    def _logits(self, audio: Audio) -> tuple[Tensor, Layout]:
        if self._normalize:
            normalize_(audio)
        with _in_eval_mode(self.model):
            return packed_logits(self.model, audio, self._graphs)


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
