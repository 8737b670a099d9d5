"""Real speech, as the real checkpoint expects it."""

import csv
import functools
import os
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

import w2v2_kernels as wk


def truths(data):
    """What is said in each file."""
    return _texts(data / "speech" / "manifest.tsv")


def stock_texts(data):
    return _texts(data / "speech" / "stock-greedy.tsv")


def clips(data):
    """Each 16 kHz mono file by name, normalised."""
    import av

    found = {}
    for name in stock_texts(data):
        with av.open(data / "speech" / name) as file:
            samples = torch.from_numpy(np.hstack([frame.to_ndarray()[0] for frame in file.decode(audio=0)])) / 32768
        found[name] = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
    return found


@functools.cache
def logits(data):
    """The real checkpoint's labels, and by file its float32 `[frames, 32]` logits, from shuffled, masked batches.

    They take minutes on a CPU, so the workers of one test run share them.
    """
    if not (run := os.environ.get("PYTEST_XDIST_TESTRUNUID")):
        return _compute_logits(data)
    path = Path(tempfile.gettempdir(), f"w2v2-logits-{run}")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(_compute_logits(data)))
    return pickle.loads(path.read_bytes())


def _compute_logits(data):
    from transformers import AutoTokenizer, Wav2Vec2ForCTC

    from bench.workloads import CHECKPOINT

    from .models import call

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = wk.apply(Wav2Vec2ForCTC.from_pretrained(CHECKPOINT, use_kernels=False).to(device))
    labels = AutoTokenizer.from_pretrained(CHECKPOINT).convert_ids_to_tokens(list(range(model.config.vocab_size)))
    audio = clips(data)
    names, found = random.Random(0).sample(list(audio), len(audio)), dict.fromkeys(audio)
    for start in range(0, len(names), 16):
        batch = names[start : start + 16]
        for name, row in zip(batch, call(model, [audio[name] for name in batch]).logits, strict=True):
            found[name] = row[: (len(audio[name]) - 80) // 320].cpu().numpy().copy()
    return labels, found


def _texts(path):
    with open(path, newline="") as file:
        return {row["file"]: row["text"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)}
