"""Real speech, as the real checkpoint expects it."""

import csv

import numpy as np
import torch


def stock_texts(data):
    with open(data / "speech" / "stock-greedy.tsv", newline="") as file:
        return {row["file"]: row["text"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)}


def clips(data):
    """Each 16 kHz mono file by name, normalised."""
    import av

    found = {}
    for name in stock_texts(data):
        with av.open(data / "speech" / name) as file:
            samples = torch.from_numpy(np.hstack([frame.to_ndarray()[0] for frame in file.decode(audio=0)])) / 32768
        found[name] = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
    return found
