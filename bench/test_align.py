"""Forced alignment from logits and texts to words, beside torchaudio, which gets its labels and gives only a path."""

import functools
import re
from itertools import cycle, islice

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import w2v2_kernels as wk

from . import speech
from .measure import cpu

functional = pytest.importorskip("torchaudio.functional")
DEVICES = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=cpu)]
)


@functools.cache
def decoder():
    return wk.CTCDecoder(speech.logits()[0])


def segments(count):
    """Each text is the model's own with one letter in 30 changed, since a perfect match is the CPU's easiest case."""
    clips = [torch.from_numpy(clip) for clip in islice(cycle(speech.logits()[1]), count)]
    texts = [" ".join(decoder().greedy(clip[None])[0].text.split()) for clip in clips]
    return clips, [re.sub(r"(.{29})[A-Z]", r"\1E", text) for text in texts]


def joined(clips, texts):
    return [torch.cat(clips)], [" ".join(texts)]


class Batch:
    def __init__(self, clips, texts, device):
        self.texts, self.lengths = texts, [len(clip) for clip in clips]
        self.rows = pad_sequence(clips, batch_first=True).to(device)
        spelled = [list(map(speech.logits()[0].index, text.replace(" ", "|"))) for text in texts]
        self.targets = [torch.tensor([labels], dtype=torch.int32, device=device) for labels in spelled]

    def ours(self):
        return [one.words for one in decoder().align(self.rows, self.lengths, self.texts)]

    def torchaudio(self, dtype=torch.float32):
        return [
            functional.forced_align(row[None, :length].log_softmax(-1, dtype=dtype), targets)
            for row, length, targets in zip(self.rows, self.lengths, self.targets, strict=True)
        ]

    def differences(self):
        """The letters whose frames are not torchaudio's. Its sums need float64 on a long clip."""
        labels, wrong = speech.logits()[0], 0
        aligned = decoder().align(self.rows, self.lengths, self.texts)
        for ours, (tokens, scores) in zip(aligned, self.torchaudio(torch.float64), strict=True):
            spans = [
                span for span in functional.merge_tokens(tokens[0].cpu(), scores[0].cpu()) if labels[span.token] != "|"
            ]
            for character, span in zip(ours.characters, spans, strict=True):
                wrong += (round(50 * character.start), round(50 * character.end)) != (span.start, span.end)
        return wrong


@DEVICES
@pytest.mark.parametrize("case", ["100 segments", "a recording of 10 minutes"])
def test_align(race, case, device):
    batch = Batch(*(segments(100) if case == "100 segments" else joined(*segments(60))), device)
    race.run("align", case, Batch.ours, {"torchaudio": Batch.torchaudio}, [batch], batch.differences(), rounds=7)


@DEVICES
def test_a_chapter(race, device):
    """torchaudio would keep a move for each of 18 billion states, so it gets the same speech already cut up."""
    parts = segments(356)
    chapter, cut = Batch(*joined(*parts), device), Batch(*parts, device)
    peers = {"torchaudio, in segments": lambda _: cut.torchaudio()}
    race.run("align", "a chapter of an hour", Batch.ours, peers, [chapter], cut.differences(), rounds=5)
