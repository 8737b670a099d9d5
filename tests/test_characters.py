"""`Transcript.characters`: each token's text, time and word."""

import json
import pickle
from itertools import groupby

import pytest
import torch
from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2PhonemeCTCTokenizer

from w2v2_kernels import CTCDecoder
from w2v2_kernels.ctc import Character

from .support.checkpoints import numbered
from .support.spoken import LETTERS, frames

BOTH_WAYS = pytest.mark.parametrize("method", ["greedy", "beam"])


def tokenizer_of(folder, labels, cls=Wav2Vec2CTCTokenizer, **options):
    (folder / "vocab.json").write_text(json.dumps(numbered(labels)))
    return cls(str(folder / "vocab.json"), **options)


@BOTH_WAYS
def test_times_confidence_and_words(method):
    labels = ["_", "|", "é", "語"]
    rows = "|", {"é": 0.6, "語": 0.4}, {"é": 0.8, "_": 0.2}, "_", "語", "|", "_", "|", {"語": 0.7, "é": 0.3}
    (found,) = getattr(CTCDecoder(labels, frame_seconds=0.1), method)(frames(labels, *rows))
    assert "characters" not in vars(found)
    assert pickle.loads(pickle.dumps(found)).characters == [
        Character("é", 0.1, 0.3, pytest.approx(0.8), 0),
        Character("語", 0.4, 0.5, pytest.approx(1), 0),
        Character("語", 0.8, 0.9, pytest.approx(0.7), 1),
    ]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("spoken", "expected"),
    [
        (["▁un", "do", "▁", "it"], [("un", 0), ("do", 0), ("it", 1)]),
        (["un", "##do", "it"], [("un", 0), ("do", 0), ("it", 1)]),
        (["in▁to", "ne▁", "it"], [("in", 0), ("to", 1), ("ne", 1), ("it", 2)]),
        (["a", "", "<unk>", "\N{IDEOGRAPHIC SPACE}", "👍🏽"], [("a", 0), ("<unk>", 0), ("👍🏽", 1)]),
    ],
    ids=["sentencepiece", "wordpiece", "spaces inside", "odd tokens"],
)
def test_a_token_is_one_character_in_each_of_its_words(method, spoken, expected):
    labels = ["<pad>", *spoken]
    (found,) = getattr(CTCDecoder(labels), method)(frames(labels, *spoken))
    assert [(character.text, character.word) for character in found.characters] == expected


def test_they_are_the_tokenizers(tmp_path):
    tokenizer = tokenizer_of(tmp_path, LETTERS[:8])
    logits = torch.randn(1, 300, 8)
    offsets = tokenizer.decode(logits[0].argmax(1), output_char_offsets=True).char_offsets
    (found,) = CTCDecoder.from_tokenizer(tokenizer, frame_seconds=1).greedy(logits)
    assert [character[:3] for character in found.characters] == [
        (one["char"], one["start_offset"], one["end_offset"]) for one in offsets if one["char"] != " "
    ]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LETTERS[:9], {"do_lower_case": True}),
        ([*LETTERS[:4], "▁a", "b", "▁", "cd", "é▁f"], {}),
        ([*LETTERS[:5], "tʃ", "ə", "aʊ"], {"cls": Wav2Vec2PhonemeCTCTokenizer, "do_phonemize": False}),
    ],
    ids=["letters", "subwords", "phonemes"],
)
def test_they_make_up_the_words_of_every_result(tmp_path, labels, options):
    decoder = CTCDecoder.from_tokenizer(tokenizer_of(tmp_path, labels, **options))
    logits, lengths = 3 * torch.randn(3, 60, len(labels)), [60, 0, 35]
    searched = decoder.beam(logits, lengths, n_best=4)
    assert len(searched[2].alternatives) == 3
    for found in (*decoder.greedy(logits, lengths), *searched, *searched[2].alternatives):
        groups = [list(group) for _, group in groupby(found.characters, lambda character: character.word)]
        assert [group[0].word for group in groups] == list(range(len(found.words)))
        for group, word in zip(groups, found.words, strict=True):
            texts, starts, ends, confidences, _ = zip(*group, strict=True)
            assert ("".join(texts), starts[0], ends[-1], min(confidences)) == word[:4]
