"""Beam search on random cases, against brute force and against the pruning rules in plain Python."""

import itertools
import random

import numpy as np
import pytest

import w2v2_kernels as wk

from .support import arpa
from .support.beam_rules import UNPRUNED, Rules, assert_same_ranking, log_softmax, ranking

# Each label and what it writes. Subwords reach one text by several routes.
VOCABULARIES = {
    "letters": {"a": "a", "b": "b", "|": " "},
    "multi-byte": {"é": "é", "語": "語", "è": "è", "|": " "},
    "digraphs": {"a": "a", "b": "b", "ab": "ab", "|": " "},
    "sentencepiece": {"▁a": " a", "▁ab": " ab", "b": "b", "a": "a", "▁": " "},
    "wordpiece": {"a": " a", "b": " b", "##a": "a", "##b": "b", "##ab": "ab"},
    "words inside tokens": {"▁a▁": " a ", "a▁b": "a b", "a": "a", "b": "b", "▁": " "},
}
EXTRAS = ["plain", "hotwords", "lm", "lm hotwords"]


class Case:
    """A decoder and the same rules, with a random blank, language model, list of words, hotwords and weights."""

    def __init__(self, folder, vocabulary, extras, seed, longest=3):
        self.rng, self.noise = random.Random(seed), np.random.default_rng(seed)
        rng = self.rng
        pairs = rng.sample([*vocabulary.items(), ("<pad>", "")], len(vocabulary) + 1)
        labels, pieces = map(list, zip(*pairs, strict=True))
        letters = sorted(set("".join(pieces)) - {" "})
        words = ["".join(word) for n in range(1, longest + 1) for word in itertools.product(letters, repeat=n)]
        lm = model = listed = None
        self.options = {}
        if "lm" in extras:
            known = rng.sample(words, min(200, len(words) // 2))
            model = arpa.write(folder / "lm.arpa", known, order=1 + seed % 6, seed=seed)
            unigrams = rng.choice([None, [], known[::2]])
            with_backoff = [word for word in known if model[(word,)][1] is not None]
            listed = set(with_backoff if unigrams is None else unigrams)
            lm = wk.LanguageModel(folder / "lm.arpa", unigrams)
            self.options |= {"alpha": rng.uniform(0, 1), "beta": rng.uniform(-1, 3)}
            self.options |= {"unk_score_offset": rng.uniform(-3, 0), "lm_score_boundary": rng.random() < 0.7}
        if "hotwords" in extras:
            self.options |= {"hotwords": rng.sample(words, 3), "hotword_weight": rng.uniform(-1, 4)}
        self.decoder = wk.CTCDecoder(labels, labels.index("<pad>"), lm=lm)
        self.rules = Rules(pieces, model, listed, **self.options)

    def logits(self, frames):
        """Flat frames, sure ones and repeats, since the search has a short cut for each."""
        scale = self.noise.choice([0.5, 2, 4], (frames, 1))
        logits = scale * self.noise.standard_normal((frames, len(self.rules.pieces)))
        for frame in range(1, frames):
            if self.rng.random() < 0.3:
                logits[frame, logits[frame - self.rng.randint(0, 1)].argmax()] += 8
        return logits.clip(-12, 12).astype(np.float32) + self.noise.uniform(0, 0.5, logits.shape).astype(np.float32)

    def beam(self, logits, **pruning):
        (found,) = self.decoder.beam(logits[None], n_best=pruning["beam_width"], **pruning, **self.options)
        return found


@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_without_pruning_it_is_brute_force(tmp_path, vocabulary, extras):
    for seed in range(12):
        case = Case(tmp_path, VOCABULARIES[vocabulary], extras, seed)
        logits = case.logits([4, 4, 3, 2, 1, 0, 4][seed % 7] + (vocabulary == "letters"))
        assert_same_ranking(ranking(case.beam(logits, **UNPRUNED)), case.rules.brute_force(logits))


@pytest.mark.parametrize("history", [None, 0, 12], ids=["all history", "pruned history", "pruned later"])
@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_narrow_beams_follow_the_rules(tmp_path, vocabulary, extras, history):
    for seed in range(6):
        case = Case(tmp_path, VOCABULARIES[vocabulary], extras, seed)
        logits = case.logits(24)
        pruning = {
            "beam_width": case.rng.choice([1, 2, 3, 7, 16]),
            "beam_prune_logp": case.rng.choice([-2, -10, -50]),
            "token_min_logp": case.rng.choice([0, -2, -5, -9]),
            "prune_history_from": history,
        }
        found = case.beam(logits, prune_history=history is not None, **pruning)
        assert_same_ranking(ranking(found), case.rules.search(logits, **pruning))


# More pairs of hypothesis and token than the search expands at once, so a frame goes through in several tiles.
@pytest.mark.parametrize(("tokens", "beam_width"), [(40, 256), (600, 16), (10_000, 3)])
@pytest.mark.parametrize("extras", ["plain", "lm hotwords"])
def test_wide_vocabularies_follow_the_rules(tmp_path, tokens, beam_width, extras):
    stems = ("".join(stem) for n in range(1, 6) for stem in itertools.product("abcdef", repeat=n))
    pairs = (pair for stem in stems for pair in ((stem, stem), (f"▁{stem}", f" {stem}")))
    case = Case(tmp_path, dict(itertools.islice(pairs, tokens - 1)), extras, seed=2)
    logits = case.noise.standard_normal((4, tokens), np.float32)
    pruning = {"beam_width": beam_width, "token_min_logp": -11}
    assert_same_ranking(ranking(case.beam(logits, **pruning)), case.rules.search(logits, **pruning))


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_one_beam_with_no_language_model_is_greedy(tmp_path, vocabulary):
    case = Case(tmp_path, VOCABULARIES[vocabulary], "plain", seed=0)
    logits = case.logits(200)
    found, (greedy,) = case.beam(logits, beam_width=1), case.decoder.greedy(logits[None])
    assert found.text.split() == greedy.text.split()
    assert [word[:3] for word in found.words] == [word[:3] for word in greedy.words]
    assert [word.confidence for word in found.words] == pytest.approx([word.confidence for word in greedy.words], 1e-5)
    assert found.acoustic_score == pytest.approx(log_softmax(logits).max(1).sum(), abs=1e-4)


@pytest.mark.parametrize("extras", EXTRAS)
def test_words_are_in_order_and_spell_the_text(tmp_path, extras):
    case = Case(tmp_path, VOCABULARIES["sentencepiece"], extras, seed=3)
    best = case.beam(case.logits(100), beam_width=30)
    assert best.alternatives
    for one in (best, *best.alternatives):
        assert " ".join(word.text for word in one.words) == one.text
        times = [0, *(time for word in one.words for time in (word.start, word.end)), 2]
        assert times == sorted(times)
        assert all(word.start < word.end and 0 < word.confidence <= 1 for word in one.words)
