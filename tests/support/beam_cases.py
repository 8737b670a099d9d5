"""Seeded searches that between them take every path through the kernel, for the emulator, the sanitizers and a GPU."""

import random
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import inf, nan
from string import ascii_lowercase

import pytest
import torch

from w2v2_kernels import CTCDecoder
from w2v2_kernels.ctc.options import to_native
from w2v2_kernels.ops import NonFiniteLogits

from . import arpa

SHARED_BYTES = 227 * 1024  # An H100's.
FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)  # In the order of `w2v2::Format`.
LETTERS = "abcdé"  # Few, so that random paths spell listed words. One takes two bytes.


@dataclass
class Case:
    """A batch and how to search it.

    Attributes:
        shape: "peaked" logits spell words, with doubt on some frames. "flat" ones are noise. "tied" ones are 0 or 1.
        tokens: Up to 32 are characters, and more are subwords.
        order: Of the language model, or 0 for none.
        edits: `(clip, frames, tokens, value)`, written over the logits.
        broken: The clip and the frame that the search must refuse.
        threads: Of an emulated block. Fewer are quicker, and go round each loop more often.
        shared_bytes: What the emulated GPU has.
    """

    shape: str = "peaked"
    lengths: tuple[int, ...] = (40, 25)
    tokens: int = 32
    blank: int = 0
    order: int = 3
    hotwords: int = 0
    dtype: torch.dtype = torch.float32
    probabilities: bool = False
    edits: tuple = ()
    broken: tuple[int, int] | None = None
    options: dict = field(default_factory=dict)
    threads: int = 8
    shared_bytes: int = SHARED_BYTES
    kernel: str = "search_in_shared_memory"

    @cached_property
    def words(self):
        rng = random.Random(0)
        return sorted({"".join(rng.choices(LETTERS, k=rng.randint(1, 4))) for _ in range(80)})

    @cached_property
    def labels(self):
        rng = random.Random(1)
        labels = dict.fromkeys(["|" if self.tokens <= 32 else "▁", *LETTERS, *ascii_lowercase, *"'-."])
        while len(labels) < self.tokens:
            labels[rng.choice(["", "▁"]) + "".join(rng.choices(LETTERS, k=rng.randint(1, 6)))] = None
        labels = list(labels)[: self.tokens - 1]
        labels.insert(self.blank, "<pad>")
        return labels

    @cached_property
    def logits(self):
        generator = torch.Generator().manual_seed(2)
        logits = torch.randn(len(self.lengths), max(self.lengths), self.tokens, generator=generator, dtype=torch.double)
        if self.shape == "tied":
            logits = (logits > 0).double()
        elif self.shape == "peaked":
            rng = random.Random(3)
            for clip in logits:
                self._speak(clip, rng)
        if self.probabilities:
            logits = logits.softmax(-1)
        for *place, value in self.edits:
            logits[tuple(place)] = value
        return logits.to(self.dtype)

    def _speak(self, clip, rng):
        space = 0 if self.blank else 1
        spoken = [
            token
            for word in rng.choices(self.words, k=len(clip))
            for letter in (*map(self.labels.index, word), space)
            for token in [letter] * rng.randint(1, 2) + [self.blank] * rng.randint(0, 2)
        ]
        for frame, token in zip(clip, spoken, strict=False):
            frame[token] += 20
            if rng.random() < 0.3:
                frame[[self.blank, space, rng.randrange(7), rng.randrange(self.tokens)]] += 18

    def decoder(self, folder):
        if self.order:
            arpa.write(folder / "lm.arpa", self.words, self.order, seed=4)
        return CTCDecoder(self.labels, self.blank, lm=folder / "lm.arpa" if self.order else None)

    def search(self, decoder, backend, logits=None):
        """All that the search tells, in a form that compares exactly."""
        logits = self.logits if logits is None else logits
        hotwords = self.words[: self.hotwords]
        search = partial(decoder.beam, logits, self.lengths, hotwords=hotwords, backend=backend, **self.options)
        if not self.broken:
            return exactly(search())
        with pytest.raises(NonFiniteLogits) as refusal:
            search()
        assert refusal.value.args == self.broken
        return self.broken

    def write(self, folder):
        """As tests/native/compare_back_ends.cpp reads it."""
        options = to_native(self.options)
        settings = {name: getattr(options, name) for name in dir(options) if name[0] != "_" and name != "check"}
        settings |= {name: getattr(self, name) for name in ("blank", "threads", "shared_bytes")}
        settings |= {"clips": len(self.lengths), "format": FORMATS.index(self.dtype)}
        settings |= {"frame_bytes": self.tokens * self.dtype.itemsize}
        files = {
            "settings": [f"{name} {float(value)}" for name, value in settings.items()],
            "pieces": self.decoder(folder).vocabulary.scored_pieces(),
            "hotwords": self.words[: self.hotwords],
        }
        for name, lines in files.items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        for clip, length in enumerate(self.lengths):
            self.logits[clip].view(torch.uint8)[:length].numpy().tofile(folder / f"clip{clip}")


def exactly(transcripts):
    return [
        [(each.text, each.words, each.acoustic_score.hex(), each.score.hex()) for each in (best, *best.alternatives)]
        for best in transcripts
    ]


def beam(width, n_best=None, **options):
    """By default the beam is kept full and all of it is reported, so that a slip far down it shows."""
    return {"beam_width": width, "n_best": n_best or width, "beam_prune_logp": -40, **options}


ALL = slice(None)
IN_GLOBAL_MEMORY = {"shared_bytes": 0, "kernel": "search_in_global_memory"}

CASES = {
    "defaults": Case(),
    "full block": Case(lengths=(30,), hotwords=9, options=beam(100), threads=256),
    "full block, full beam": Case("flat", (4,), options=beam(100, prune_history=True), threads=256),
    "no language model": Case(order=0, options=beam(16), threads=4),
    "1-grams": Case(order=1, options=beam(16, lm_score_boundary=False)),
    "2-grams, blank last": Case(order=2, blank=31, options=beam(16, alpha=1.3, beta=-0.5, unk_score_offset=-2)),
    "6-grams, blank inside": Case(lengths=(150,), order=6, blank=3, options=beam(16), threads=4),
    "hotwords": Case(hotwords=30, options=beam(20, 5, hotword_weight=3), threads=16),
    "hotwords alone": Case(order=0, hotwords=30, options=beam(20)),
    "worst alignment": Case("flat", (20,), tokens=7, options=beam(40, worst_alignment=True)),
    "history pruning": Case(lengths=(90, 60), order=2, options=beam(12, prune_history=True, prune_history_from=9)),
    "history pruning, flat": Case("flat", (25,), tokens=7, order=0, options=beam(30, prune_history=True)),
    "beam of 1": Case("flat", options=beam(1)),
    "only the best survives": Case("tied", (20,), options=beam(8, beam_prune_logp=0)),
    # Several tiles a frame and nothing under the bar, so the pool fills and is thinned.
    "no pruning": Case("flat", (8, 5), options=beam(64, beam_prune_logp=-inf, token_min_logp=-inf), threads=32),
    # Equal scores send the radix selection on into the hashes.
    "ties": Case("tied", (12, 7), order=0, options=beam(50), threads=16),
    "ties, worst alignment": Case("tied", (20,), tokens=3, order=0, options=beam(30, worst_alignment=True)),
    # Past 256 the tile grows with the beam.
    "beam of 300": Case("flat", (6,), options=beam(300), threads=64),
    "beam too wide for any shared memory": Case(
        "flat", (5, 4), tokens=12, options=beam(1000, 50), threads=16, kernel="search_in_global_memory"
    ),
    "global memory": Case(lengths=(30, 40, 20), hotwords=9, options=beam(10), **IN_GLOBAL_MEMORY),
    "global memory, ties": Case("tied", (8, 8), options=beam(40, prune_history=True), **IN_GLOBAL_MEMORY),
    # 8 and 16 lanes read a frame of these, and a whole warp one of the larger vocabularies.
    "60 subwords": Case("flat", (12,), tokens=60, options=beam(24), threads=64),
    "100 subwords": Case(tokens=100, hotwords=20, options=beam(24), threads=32),
    "10,000 subwords": Case(lengths=(20,), tokens=10_000, blank=9_999, options=beam(32), threads=64),
    "10,000 subwords, all tried": Case("flat", (2,), tokens=10_000, options=beam(5, token_min_logp=-inf)),
    # The edits are subnormal numbers, which a GPU must not flush to zero, and a token that is ruled out.
    "float16": Case("tied", (12,), dtype=torch.float16, edits=((0, ALL, 2, 3e-6), (0, ALL, 4, -inf)), options=beam(20)),
    "bfloat16": Case(dtype=torch.bfloat16, tokens=31, options=beam(10)),
    "float64": Case(dtype=torch.float64, options=beam(10)),
    "subnormal float32": Case("tied", (9,), 7, edits=((0, ALL, ALL, 0), (0, ALL, 3, 1e-40)), options=beam(10)),
    "probabilities": Case(probabilities=True, edits=((0, slice(33, None), ALL, -100),), options=beam(10)),
    "float16 probabilities": Case(probabilities=True, dtype=torch.float16, options=beam(10)),
    "probabilities but for one frame": Case(lengths=(20,), probabilities=True, edits=((0, 18, 5, 3),), options=beam(4)),
    "padding": Case(edits=((0, slice(30, None), ALL, -100), (0, 9, ALL, -100), (1, ALL, ALL, -100)), options=beam(10)),
    "empty clips": Case(lengths=(0, 12, 1, 0), options=beam(10)),
    "NaN": Case(edits=((1, 20, 3, nan), (1, 7, 30, -nan)), broken=(1, 7)),
    "infinity": Case(dtype=torch.float16, edits=((0, 39, 0, inf), (1, 2, 0, inf)), broken=(0, 39)),
    "no possible token": Case(edits=((1, 0, ALL, -inf),), broken=(1, 0)),
    # Enough frames for the C++ back end to start threads.
    "many frames": Case(lengths=(400, 390, 410, 380), tokens=7, options=beam(6, 2), threads=4),
}
