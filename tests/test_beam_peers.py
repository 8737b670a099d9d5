"""Beam search on the real checkpoint's logits, beside pyctcdecode 0.5.0 and `Wav2Vec2ProcessorWithLM`."""

import gzip
import inspect
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import w2v2_kernels as wk

from .support import speech
from .support.beam_rules import assert_same_ranking, ranking
from .support.checkpoints import numbered
from .support.spoken import frames

pytestmark = pytest.mark.slow

THREE_GRAM, FOUR_GRAM = "en-us-3gram.arpa.gz", "libri-4gram.arpa.gz"
BINARIES = [f"libri-4gram.{kind}.bin" for kind in ("probing", "trie", "trie-quantized")]
LMS = [None, THREE_GRAM, FOUR_GRAM, *BINARIES]
# The peer takes its log-softmax in the type that it is given.
EXACT = np.float64


@pytest.fixture
def labels(data):
    return speech.logits(data)[0]


@pytest.fixture
def clips(data):
    return list(speech.logits(data)[1].values())


@pytest.fixture
def make_peer(data, tmp_path):
    def make(labels, lm, **weights):
        from pyctcdecode import build_ctcdecoder

        path = lm and data / "lm" / lm
        if lm and path.suffix == ".gz":
            # It lists unigrams only from a file that ends in ".arpa".
            (path := tmp_path / path.stem).write_bytes(gzip.decompress((data / "lm" / lm).read_bytes()))
        return build_ctcdecoder(labels, path and str(path), **weights)

    return make


@pytest.fixture
def make_ours(data):
    return lambda labels, lm: wk.CTCDecoder(labels, lm=lm and data / "lm" / lm)


@pytest.fixture
def _no_empty_word(monkeypatch):
    """The one rule on which we differ: after a final space, the peer scores the empty string as an unknown word."""
    import kenlm
    from pyctcdecode import LanguageModel

    original = LanguageModel.score

    def score(self, state, word, is_last_word=False):
        if word:
            return original(self, state, word, is_last_word)
        end = self._kenlm_model.BaseScore(state, "</s>", kenlm.State())
        return self.alpha * math.log(10) * end * self.score_boundary, state

    monkeypatch.setattr(LanguageModel, "score", score)


def assert_same_beams(ours, peer, clips, **options):
    for clip in clips:
        found, expected = ours.decode_beams(clip, **options), peer.decode_beams(clip.astype(EXACT), **options)
        assert_same_ranking(*([(beam[0], *beam[3:]) for beam in beams] for beams in (found, expected)))
        assert found[0].word_frames == expected[0][2]


@pytest.mark.parametrize("lm", LMS)
def test_best_texts_and_offsets_are_the_peers(data, labels, clips, make_ours, make_peer, lm):
    import jiwer

    ours, peer = make_ours(labels, lm), make_peer(labels, lm)
    found, expected = ([decoder.decode_beams(clip)[0] for clip in clips] for decoder in (ours, peer))
    same = [(a[2], b[2]) for a, b in zip(found, expected, strict=True) if a[0] == b[0]]
    assert len(same) >= 0.98 * len(clips) > 90
    assert [pair for pair in same if pair[0] != pair[1]] == []
    truths = [speech.truths(data)[name] for name in speech.logits(data)[1]]
    rates = [jiwer.wer(truths, [beam[0] for beam in beams]) for beams in (found, expected)]
    assert rates[0] == pytest.approx(rates[1], abs=0.001)
    packed = ours.beam(np.concatenate(clips), wk.Layout([len(clip) for clip in clips], "cpu"))
    assert [transcript.text for transcript in packed] == [beam.text for beam in found]


@pytest.mark.usefixtures("_no_empty_word")
@pytest.mark.parametrize("lm", LMS)
def test_but_for_the_empty_word_every_beam_is_the_peers(labels, clips, make_ours, make_peer, lm):
    assert_same_beams(make_ours(labels, lm), make_peer(labels, lm), clips)


@pytest.mark.usefixtures("_no_empty_word")
@pytest.mark.parametrize("lm", [None, FOUR_GRAM])
@pytest.mark.parametrize(
    "options",
    [
        {"beam_width": 1},
        {"beam_width": 8, "beam_prune_logp": -25, "token_min_logp": -9},
        {"beam_width": 256, "beam_prune_logp": -14},
        {"prune_history": True, "token_min_logp": -7},
        {"hotword_weight": 10},
        {"hotword_weight": 2.5, "prune_history": True},
    ],
    ids=lambda options: " ".join(f"{name}={value}" for name, value in options.items()),
)
def test_options_and_hotwords(data, labels, clips, make_ours, make_peer, lm, options):
    if "hotword_weight" in options:
        # Words that the model mishears. Few clips, since the peer searches each whole text for them at every step.
        truths, heard = speech.truths(data), speech.stock_texts(data)
        missed = {name: set(truths[name].split()) - set(text.split()) for name, text in heard.items()}
        chosen = {name: clip for name, clip in speech.logits(data)[1].items() if missed[name] and len(clip) < 400}
        clips, options = (
            chosen.values(),
            options | {"hotwords": ["OF THE", *(" ".join(missed[name]) for name in chosen)]},
        )
        assert len(clips) >= 8
    else:
        clips = clips[::4]
    assert_same_beams(make_ours(labels, lm), make_peer(labels, lm), clips, **options)


@pytest.mark.usefixtures("_no_empty_word")
@pytest.mark.parametrize("lm", [None, THREE_GRAM])
@pytest.mark.parametrize("marks", [("▁", ""), ("", "##")], ids=["sentencepiece", "wordpiece"])
def test_subwords(data, make_ours, make_peer, lm, marks):
    """Noisy logits say the true texts in pieces of two letters."""
    texts = [
        [marks[at > 0] + word[at : at + 2] for word in text.split()[:12] for at in range(0, len(word), 2)]
        for text in list(speech.truths(data).values())[:16]
    ]
    labels, rng = ["<pad>", *sorted({piece for text in texts for piece in text})], np.random.default_rng(0)
    paths = [[token for piece in text for token in [labels.index(piece)] * rng.integers(1, 3) + [0]] for text in texts]
    clips = [11 * np.eye(len(labels))[path] + rng.normal(0, 2, (len(path), len(labels))) for path in paths]
    assert_same_beams(make_ours(labels, lm), make_peer(labels, lm), [np.float32(clip) for clip in clips], beam_width=30)


@pytest.mark.usefixtures("_no_empty_word")
@pytest.mark.parametrize(("lm", "listed"), [(FOUR_GRAM, False), (BINARIES[0], False), (BINARIES[2], True)])
def test_a_folder_that_the_peer_saved(data, labels, clips, make_peer, tmp_path, lm, listed):
    unigrams = sorted(set(" ".join(speech.truths(data).values()).split())) if listed else None
    weights = {"alpha": 0.8, "beta": 0.25, "unk_score_offset": -4.0, "lm_score_boundary": listed}
    peer = make_peer(labels, lm, unigrams=unigrams, **weights)
    (tmp_path / "saved").mkdir()
    peer.save_to_dir(tmp_path / "saved")
    assert_same_beams(wk.CTCDecoder.from_pretrained(tmp_path / "saved"), peer, clips[::3])


def test_decode_beams_has_the_peers_parameters():
    from pyctcdecode import BeamSearchDecoderCTC

    ours, theirs = (
        list(inspect.signature(cls.decode_beams).parameters) for cls in (wk.CTCDecoder, BeamSearchDecoderCTC)
    )
    assert (ours[:-1], theirs[-1]) == (theirs[:-1], "lm_start_state")


@pytest.fixture
def processor(labels, make_peer, tmp_path):
    if not hasattr(transformers, "Wav2Vec2ProcessorWithLM"):
        pytest.skip("this transformers has no Wav2Vec2ProcessorWithLM")
    (tmp_path / "vocab.json").write_text(json.dumps(numbered(labels)))
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"))
    return transformers.Wav2Vec2ProcessorWithLM(*parts, make_peer(labels, FOUR_GRAM))


def test_the_parameters_are_the_processors(processor):
    def parameters(method):
        return [(one.name, one.default) for one in inspect.signature(method).parameters.values()]

    logits, _, _, *rest, _ = ours = parameters(wk.CTCDecoder("_a").batch_decode)
    assert ours[:-1] == parameters(processor.batch_decode)
    assert [logits, *rest] == parameters(processor.decode)


def assert_same_fields(found, expected):
    assert list(found.keys()) == list(expected.keys())
    assert (found.text, found.word_offsets) == (expected.text, expected.word_offsets)
    torch.testing.assert_close(found[1:3], expected[1:3], rtol=0, atol=1e-4, check_dtype=False)


@pytest.mark.usefixtures("_no_empty_word")
@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (20, -8.0, -6.0, ["CHAUCER'S"], 4.0, 0.3, 1.0, -5.0, False, True),
        (*[None] * 9, True, 3),
        (*[None] * 9, False, 2),
    ],
    ids=["defaults", "every option", "n-best with offsets", "n-best"],
)
def test_the_fields_are_the_processors(labels, clips, make_ours, processor, arguments):
    ours, clips = make_ours(labels, FOUR_GRAM), [clip.astype(EXACT) for clip in clips[::12]]
    assert_same_fields(ours.decode(clips[1], *arguments), processor.decode(clips[1], *arguments))
    padded = torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, clips)], True, -100).numpy()
    with pytest.MonkeyPatch.context() as patch:
        # It then decodes clip by clip, and does not fork a process that has threads.
        patch.setattr(inspect.getmodule(processor), "get_start_method", lambda: "spawn")
        expected = processor.batch_decode(padded, None, None, *arguments)
    assert_same_fields(ours.batch_decode(padded, None, None, *arguments), expected)


@pytest.fixture
def parts(labels, clips):
    """An hour in all, each ending in a delimiter."""
    return [np.concatenate([clip, frames(labels, "|")[0].numpy()]) for clip in clips * 4]


def test_an_hour_is_its_parts_in_turn(labels, parts):
    """With no language model, a certain delimiter makes what follows independent of what went before."""
    decoder = wk.CTCDecoder(labels)
    (whole,) = decoder.beam(np.concatenate(parts)[None], prune_history=True)
    alone = decoder.beam(np.concatenate(parts), wk.Layout([len(part) for part in parts], "cpu"), prune_history=True)
    assert whole.words[-1].end > 3600
    assert whole.text == " ".join(one.text for one in alone)
    offsets = 0.02 * np.cumsum([0, *map(len, parts[:-1])])
    starts = [offset + word.start for offset, one in zip(offsets, alone, strict=True) for word in one.words]
    assert [word.start for word in whole.words] == pytest.approx(starts, abs=0.021)


@pytest.mark.parametrize("prune_history", [False, True])
def test_an_hour_with_a_language_model_has_the_score_of_its_text(data, labels, clips, parts, make_ours, prune_history):
    import jiwer

    decoder = make_ours(labels, THREE_GRAM)
    (best,) = decoder.beam(np.concatenate(parts)[None], prune_history=prune_history)
    ((text, acoustic, total),) = ranking(best)
    known = {word for word, listed in zip(decoder.lm.words, decoder.lm.listed, strict=True) if listed}
    log10 = decoder.lm.score(text) - 10 * sum(word not in known for word in text.split())
    assert total - acoustic == pytest.approx(0.5 * math.log(10) * log10 + 1.5 * len(best.words), abs=1e-4)
    truth = " ".join(speech.truths(data)[name] for name in speech.logits(data)[1])
    in_parts = " ".join(decoder.batch_decode(clips).text)
    assert jiwer.wer(" ".join([truth] * 4), text) <= jiwer.wer(truth, in_parts) + 0.005


MEASURE = """
import json, re, sys, numpy as np, w2v2_kernels as wk
from pathlib import Path

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

logits, decoder = np.load(sys.argv[1])[None], wk.CTCDecoder(json.loads(sys.argv[2]), lm=sys.argv[3])
decoder.beam(logits[:, :100])
Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
before = peak()
for frames in (180_000, 720_000):
    decoder.beam(logits[:, :frames])
    print((peak() - before) / frames)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_memory_is_linear_in_the_frames(data, labels, clips, tmp_path):
    np.save(tmp_path / "hours.npy", np.resize(np.concatenate(clips), (720_000, 32)))
    command = [sys.executable, "-c", MEASURE, tmp_path / "hours.npy", json.dumps(labels), data / "lm" / THREE_GRAM]
    one_hour, four_hours = map(float, subprocess.check_output(command).split())
    # Bytes a frame. The logits themselves take 128.
    assert 0 < four_hours < 256
    assert one_hour < 256
