"""Real speech, as the real checkpoint expects it."""

import csv
import functools

import numpy as np
import torch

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
    """The real checkpoint's labels, and by file its float32 `[frames, 32]` logits for each clip alone."""
    from transformers import AutoTokenizer, Wav2Vec2ForCTC

    from bench.workloads import CHECKPOINT

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = wk.apply(Wav2Vec2ForCTC.from_pretrained(CHECKPOINT, use_kernels=False).to(device))
    labels = AutoTokenizer.from_pretrained(CHECKPOINT).convert_ids_to_tokens(list(range(model.config.vocab_size)))
    with torch.no_grad():
        found = {name: model(clip[None].to(device)).logits[0].cpu().numpy() for name, clip in clips(data).items()}
    return labels, found


def _texts(path):
    with open(path, newline="") as file:
        return {row["file"]: row["text"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)}
