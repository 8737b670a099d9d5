"""Beam search in plain Python and float64: by brute force, and with its pruning."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from . import arpa

UNPRUNED = {"beam_width": 4096, "beam_prune_logp": -math.inf, "token_min_logp": -math.inf}


@dataclass
class Rules:
    """`pieces` has what each token writes: nothing for the blank, and a space where a word ends."""

    pieces: list
    model: dict | None = None
    listed: set | None = None
    hotwords: tuple = ()
    alpha: float = 0.5
    beta: float = 1.5
    unk_score_offset: float = -10
    lm_score_boundary: bool = True
    hotword_weight: float = 10

    def brute_force(self, logits):
        """Every text with its acoustic and total scores, best first."""
        rows, masses = np.exp(log_softmax(logits)).tolist(), defaultdict(float)
        for path in itertools.product(range(len(self.pieces)), repeat=len(rows)):
            text = "".join(self.pieces[token] for token, _ in itertools.groupby(path))
            masses[tuple(text.split())] += math.prod(row[token] for row, token in zip(rows, path, strict=True))
        return self._ranked({words: math.log(mass) for words, mass in masses.items()})

    def search(self, logits, beam_width=100, beam_prune_logp=-10, token_min_logp=-5, prune_history_from=None):
        """As `brute_force`, for what is left. A hypothesis is its words, its unfinished word and its latest token."""
        beam = {((), "", None): 0.0}
        history = max(1, max(map(len, self.model)) - 1) if self.model else 1
        for frame, row in enumerate(log_softmax(logits)):
            pool = defaultdict(lambda: -math.inf)
            for token in {row.argmax(), *np.flatnonzero(row >= token_min_logp)}:
                for (words, unfinished, last), acoustic in beam.items():
                    *finished, rest = (unfinished + ("" if token == last else self.pieces[token])).split(" ")
                    key = (*words, *filter(None, finished)), rest, token
                    pool[key] = np.logaddexp(pool[key], acoustic + row[token])
            totals = {key: acoustic + self._finished(key[0]) + self._pending(key[1]) for key, acoustic in pool.items()}
            ranked = sorted(totals, key=totals.get, reverse=True)[:beam_width]
            kept = [key for key in ranked if totals[key] >= totals[ranked[0]] + beam_prune_logp]
            if prune_history_from is not None and frame >= prune_history_from:
                kept = {(key[0][-history:], *key[1:]): key for key in reversed(kept)}.values()
            beam = {key: pool[key] for key in kept}

        texts = defaultdict(lambda: -math.inf)
        for (words, unfinished, _), acoustic in beam.items():
            words += (unfinished,) if unfinished else ()
            texts[words] = np.logaddexp(texts[words], acoustic)
        ranked = self._ranked(texts)
        return [result for result in ranked if result[2] >= ranked[0][2] + beam_prune_logp]

    def _ranked(self, texts):
        results = [(" ".join(words), score, score + self._finished(words, end=True)) for words, score in texts.items()]
        return sorted(results, key=lambda result: -result[2])

    def _finished(self, words, end=False):
        bonus = self.hotword_weight * sum(word in self.hotwords for word in words)
        if self.model is None:
            return bonus
        start = ("<s>",) if self.lm_score_boundary else ()
        sentence = (*start, *words, *(("</s>",) if start and end else ()))
        log10 = sum(arpa.score(self.model, sentence[:at], sentence[at]) for at in range(len(start), len(sentence)))
        unknown = sum(word not in self.listed if self.listed else (word,) not in self.model for word in words)
        return bonus + self.alpha * math.log(10) * (log10 + unknown * self.unk_score_offset) + self.beta * len(words)

    def _pending(self, unfinished):
        if lengths := [len(word) for word in self.hotwords if word.startswith(unfinished)]:
            return self.hotword_weight * len(unfinished) / min(lengths)
        if not unfinished or self.model is None or any(word.startswith(unfinished) for word in self.listed or ()):
            return 0
        return self.unk_score_offset * max(1, len(unfinished) / 6)


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def ranking(transcript):
    """A result of `beam` in the form of those above."""
    return [(one.text, one.acoustic_score, one.score) for one in (transcript, *transcript.alternatives)]


def assert_same_ranking(found, expected, tolerance=1e-4):
    """Texts may change places only if their totals are within the tolerance."""
    assert sorted(text for text, *_ in found) == sorted(text for text, *_ in expected)
    np.testing.assert_allclose([one[1:] for one in sorted(found)], [one[1:] for one in sorted(expected)], 0, tolerance)
    np.testing.assert_allclose([one[2] for one in found], [one[2] for one in expected], 0, tolerance)
