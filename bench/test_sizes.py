"""Inputs that nothing was tuned for, through each way in. A GPU takes every combination, and the CPU a few."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import w2v2_kernels as wk
from tests.support.checkpoints import local_processor, numbered
from w2v2_kernels.check import SAMPLE, speech
from w2v2_kernels.parity import twin

from . import peers, workloads
from .test_transcribe import LABELS, parity_of_logits, stock_pipeline

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", "bfloat16") if GPU else ("cpu", "float32")
SIZES = {
    "1 of 0.3 s": [0.3],
    "3 of 0.3 to 4 s": [0.3, 4, 1.7],
    "200 of 0.3 to 0.5 s": list(np.linspace(0.3, 0.5, 200)),
    "1 of 60 s": [60],
    "1 of 10 s among 11 of 0.5 s": [0.5] * 5 + [10] + [0.5] * 6,
}
SMALL = list(SIZES)[:2]
DTYPES = "float32", "bfloat16", "float16"
MODELS = [
    (name, dtype, size)
    for name, dtype, size in itertools.product(("base", "base, 5,000 tokens", "large", "1b"), DTYPES, SIZES)
    if GPU or (name, dtype) == ("base", "float32") or (size in SMALL and (name == "base" or dtype == "float32"))
]


def rounds(size):
    return 15 if GPU else 9 if size in SMALL else 2


def padded(clips, like):
    rows = pad_sequence(clips, batch_first=True).to(like.device, like.dtype)
    mask = pad_sequence([torch.ones(len(clip), dtype=torch.long) for clip in clips], batch_first=True)
    return rows, mask.to(like.device) if len(clips) > 1 else None


def parity_alone(model, stock, clips):
    """Over all the clips, since a very short one can magnify the rounding of either side tenfold."""
    logits = model(*padded(clips, stock)).logits
    rows = [clip[None].to(stock.device, stock.dtype) for clip in clips]
    found = [own[: (len(clip) - 80) // 320] for own, clip in zip(logits, clips, strict=True)]
    return peers.parity(found, stock, lambda module, to: [module(row.to(to)).logits[0] for row in rows])


def race_forward(race, key, case, model, stock, size, parity):
    inputs = [padded(speech(SIZES[size]), stock)]
    sides = {"sdpa": lambda batch: stock(*batch)}
    race.run(key, case, lambda batch: model(*batch), sides, inputs, parity, rounds=rounds(size))


@pytest.mark.parametrize(("name", "dtype", "size"), MODELS)
def test_apply(race, name, dtype, size):
    stock = workloads.stock_model(name, getattr(torch, dtype), DEVICE)
    model = wk.apply(twin(stock))
    parity = parity_alone(model, stock, speech(SIZES[size]))
    race_forward(race, "sizes", f"{name}, {dtype}, {size}", model, stock, size, parity)


@pytest.fixture
def stock():
    return workloads.stock_model("base", getattr(torch, DTYPE), DEVICE)


@pytest.mark.parametrize("size", SIZES if GPU else SMALL)
def test_use_kernels(race, stock, size, tmp_path):
    wk.register()
    stock.save_pretrained(tmp_path)
    model = type(stock).from_pretrained(tmp_path, use_kernels=True, dtype=stock.dtype).to(DEVICE)
    parity = parity_alone(model, stock, speech(SIZES[size]))
    race_forward(race, "ways", f"use_kernels, {size}", model, stock, size, parity)


@pytest.mark.parametrize("size", SIZES if GPU else [*SMALL, "200 of 0.3 to 0.5 s"])
def test_modules(race, stock, size):
    """In a stock model, where they see padded rows, and so give stock's batched result."""
    model, config = twin(stock), stock.config
    base = model.base_model
    places = [(base, "feature_extractor", wk.nn.FeatureEncoder(config))]
    places += [(base.encoder, "pos_conv_embed", wk.nn.PositionalConv(config))]
    heads = config.hidden_size, config.num_attention_heads
    places += [(layer, "attention", wk.nn.Attention(*heads)) for layer in base.encoder.layers]
    for parent, name, module in places:
        module.load_state_dict(getattr(parent, name).state_dict(), assign=True)
        setattr(parent, name, module.eval())
    rows, mask = padded(speech(SIZES[size]), stock)
    parity = peers.parity(model(rows, mask).logits, stock, lambda module, to: module(rows.to(to), mask).logits)
    race_forward(race, "ways", f"wk.nn, {size}", model, stock, size, parity)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("way", ["pipeline", "Transcriber"])
def test_to_text(race, stock, way, size, tmp_path):
    """The stock pipeline takes batches of 16, except that a CPU takes a few unlike clips one at a time."""
    processor, clips = local_processor(tmp_path, numbered(LABELS)), speech(SIZES[size])
    arrays, theirs = [clip.numpy() for clip in clips], stock_pipeline(twin(stock), processor)
    batch_size = 16 if len(clips) > 16 or (GPU and len(clips) > 1) else 1
    if way == "pipeline":
        pipe = stock_pipeline(wk.apply(twin(stock)), processor)
        ours, parity = lambda arrays: pipe(arrays, batch_size=16), parity_alone(pipe.model, stock, clips)
    else:
        ours = wk.Transcriber(twin(stock), processor)
        parity = parity_of_logits(ours, stock, processor, [array[: 5 * workloads.RATE] for array in arrays[:3]])
    sides = {"sdpa": lambda arrays: theirs(arrays, batch_size=batch_size)}
    race.run("ways", f"{way}, {size}", ours, sides, [arrays], parity, rounds=rounds(size))


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | environment, "stderr": subprocess.DEVNULL}
    return subprocess.check_output(command, text=True, **options)


FIRST_CALL = """
import sys, torch, w2v2_kernels as wk
from bench import workloads
model = workloads.stock_model("base", torch.{dtype}, "{device}")
model = wk.apply(model) if sys.argv[1] == "ours" else model
model(torch.randn(1, 80_000).to(model.device, model.dtype)).logits.cpu()
"""


@pytest.mark.parametrize("cache", ["cold", "cached"] if GPU else ["cold"])
def test_first_call(race, stock, cache, tmp_path):
    """From the start of a process to the logits of 5 s. A CPU compiles nothing, so there it is always cold."""
    script = FIRST_CALL.format(dtype=DTYPE, device=DEVICE)
    caches = (tmp_path / str(turn) for turn in (itertools.count() if cache == "cold" else itertools.repeat(0)))

    def side(name):
        return lambda _: python("-c", script, name, TRITON_CACHE_DIR=str(next(caches)))

    parity = parity_alone(wk.apply(twin(stock)), stock, speech([5]))
    race.run("ways", f"first call, {cache}", side("ours"), {"sdpa": side("stock")}, [None], parity, rounds=3)


PIPELINE = f"""
import av, sys, torch, transformers
stock = dict(use_kernels=False)
pipe = transformers.pipeline("automatic-speech-recognition", "{workloads.CHECKPOINT}", model_kwargs=stock)
for path in sys.argv[1:]:
    audio = torch.cat([torch.from_numpy(frame.to_ndarray()[0]) for frame in av.open(path).decode(audio=0)]) / 2**15
    print(pipe(audio.numpy())["text"])
"""


@pytest.mark.parametrize("files", [1, 30])
def test_command_line(race, files, tmp_path):
    """A whole process on the real checkpoint, against a script around the stock pipeline."""
    paths = [tmp_path / f"{number}.flac" for number in range(files)]
    for path in paths:
        path.write_bytes(SAMPLE.read_bytes())
    said = {}

    def side(name, *command):
        def run(_):
            said[name] = [line.split("\t")[-1] for line in python(*command, *paths).splitlines()]

        return run

    ours, theirs = side("ours", "-m", "w2v2_kernels", "transcribe"), side("sdpa", "-c", PIPELINE)
    ours(None), theirs(None)
    wrong = sum(a != b for a, b in zip(said["ours"], said["sdpa"], strict=True))
    race.run("ways", f"command line, {files} of 3.5 s", ours, {"sdpa": theirs}, [None], wrong, rounds=2)
