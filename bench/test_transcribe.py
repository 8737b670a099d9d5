"""`Transcriber` from audio to text, against the transformers pipeline and against our model alone."""

import itertools
import string
import time
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoProcessor, pipeline

import w2v2_kernels as wk
from tests.support.checkpoints import local_processor, numbered
from tests.support.speech import stock_texts
from w2v2_kernels.integrations.packed_ctc import packed_logits
from w2v2_kernels.ops.normalize import normalize_
from w2v2_kernels.parity import twin
from w2v2_kernels.transcribe import batching
from w2v2_kernels.transcribe.sources import read_file

from . import peers, speech, workloads
from .measure import cpu

CLIPS = 1000
LABELS = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
BATCH_SIZES = (1, 8, 16, 32, 64)


def stock_pipeline(stock, processor):
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    return pipeline("automatic-speech-recognition", stock, **parts, device=stock.device, dtype=stock.dtype)


def best_batch_size(pipe, clips):
    """Each is timed on its second pass, since a new shape costs stock a search for convolution algorithms."""

    def seconds(size):
        pipe(clips, batch_size=size)
        start = time.perf_counter()
        pipe(clips, batch_size=size)
        return time.perf_counter() - start

    return min(BATCH_SIZES, key=seconds)


def model_alone(transcriber, clips):
    """On the transcriber's batches, which are on the device and normalised already."""
    grouped = batching.batches(clips, lambda clip: 1 + len(clip) // 320, transcriber.batch_frames)
    batches = [batching.pack(batch, transcriber.model.device) for batch in grouped if batch]
    for audio in batches:
        normalize_(audio)
    return torch.inference_mode()(lambda _: [packed_logits(transcriber.model, audio) for audio in batches])


def parity_of_logits(transcriber, stock, processor, clips):
    """Random weights give near ties, and so texts that rounding changes. This compares what the decoder is given."""
    with mock.patch.object(transcriber.decoder, "greedy", wraps=transcriber.decoder.greedy) as greedy:
        assert len(transcriber(clips)) == len(clips)
    logits = [own for call in greedy.call_args_list for own in call.args[1].split(call.args[0])]
    checked = (0, len(clips) // 2, len(clips) - 1)
    features = (processor.feature_extractor(clips[at], sampling_rate=workloads.RATE) for at in checked)
    rows = [torch.from_numpy(one.input_values[0])[None].to(stock.device, stock.dtype) for one in features]
    return peers.parity(
        [logits[at] for at in checked], stock, lambda module, to: [module(row.to(to)).logits[0] for row in rows]
    )


def contest(stock, folder, count):
    """The arguments of a race on `count` clips of noise, with the lengths of real ones."""
    processor = local_processor(folder, numbered(LABELS))
    random, lengths = np.random.default_rng(0), itertools.cycle(workloads.samples("mixed"))
    clips = [0.1 * random.standard_normal(length, np.float32) for length in itertools.islice(lengths, count)]
    transcriber, pipe = wk.Transcriber(twin(stock), processor), stock_pipeline(twin(stock), processor)
    parity = parity_of_logits(transcriber, stock, processor, clips)
    size, audio_seconds = best_batch_size(pipe, clips[:128]), sum(map(len, clips)) / workloads.RATE
    rivals = {"pipeline": lambda clips: pipe(clips, batch_size=size), "model alone": model_alone(transcriber, clips)}
    return {
        "ours": transcriber,
        "peers": rivals,
        "inputs": [clips],
        "parity": parity,
        "extra": lambda seconds: {"times_real_time": audio_seconds / seconds, "pipeline_batch_size": size},
    }


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_arrays(race, tmp_path, dtype):
    stock = workloads.stock_model("base", getattr(torch, dtype), "cuda")
    race.run("transcribe", f"base {dtype}", **contest(stock, tmp_path, CLIPS), rounds=3)


@cpu
def test_cpu_files(race):
    """The pipeline runs clip by clip, which is its fastest on a CPU, and reads files our way to need no ffmpeg."""
    expected = dict(list(stock_texts(speech.folder()).items())[::8])
    paths = [speech.folder() / "speech" / name for name in expected]
    stock = workloads.stock_model("base", torch.float32, "cpu")
    processor = AutoProcessor.from_pretrained(workloads.CHECKPOINT)
    transcriber, pipe = wk.Transcriber(twin(stock), processor), stock_pipeline(stock, processor)

    def read(paths):
        return [read_file(path, workloads.RATE).numpy() for path in paths]

    clips = read(paths)
    wrong = sum(found.text != text for found, text in zip(transcriber(paths), expected.values(), strict=True))
    rivals = {"pipeline": lambda paths: pipe(read(paths)), "model alone": model_alone(transcriber, clips)}
    audio_seconds = sum(map(len, clips)) / workloads.RATE

    def figures(seconds):
        return {"times_real_time": audio_seconds / seconds}

    race.run("transcribe", "base float32", transcriber, rivals, [paths], wrong, rounds=3, extra=figures)
