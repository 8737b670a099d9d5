"""`decode`, `batch_decode` and `decode_beams`, and the speech pipeline. `test_beam_peers.py` has the originals."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from transformers import pipeline

import w2v2_kernels as wk

from .support.beam_rules import assert_same_ranking, ranking
from .support.checkpoints import save, talkative_model
from .support.spoken import LETTERS, frames, say, write_lm

MISHEARD = say(LETTERS, "A CAT", heard="A KAT")[0].numpy()
OFFSETS = [{"word": "A", "start_offset": 0, "end_offset": 1}, {"word": "CAT", "start_offset": 4, "end_offset": 9}]


@pytest.fixture
def decoder(tmp_path):
    return wk.CTCDecoder(LETTERS, lm=write_lm(tmp_path / "lm.arpa", {"A": -1, "CAT": -1, "KAT": -3}))


def test_one_clip_has_plain_fields(decoder):
    output = decoder.decode(MISHEARD, output_word_offsets=True)
    acoustic = math.log(0.4)
    total = acoustic - 1.5 * math.log(10) + 3
    assert output.to_tuple() == ("A CAT", pytest.approx(acoustic), pytest.approx(total), OFFSETS)
    assert list(output) == ["text", "logit_score", "lm_score", "word_offsets"]
    assert [type(field) for field in output.values()] == [str, float, float, list]
    assert output.text == output["text"] == output[0] == output[:2][0]
    assert pickle.loads(pickle.dumps(output)).text == copy.deepcopy(output).text == "A CAT"


def test_offsets_are_none_unless_asked_for(decoder):
    for output in (decoder.decode(MISHEARD), decoder.batch_decode([MISHEARD])):
        assert (output.word_offsets, len(output)) == (None, 3)
        assert not hasattr(output, "char_offsets")


@pytest.mark.parametrize("n_best", [2, 1000])
def test_n_best_makes_lists_of_what_there_is(decoder, n_best):
    output = decoder.batch_decode([MISHEARD, MISHEARD[:2]], n_best=n_best, output_word_offsets=True)
    assert output.text == [["A CAT", "A KAT"], ["A"]]
    assert output.word_offsets[0][0] == OFFSETS
    assert [[*map(len, field)] for field in output.values()] == [[2, 1]] * 4
    assert decoder.decode(MISHEARD, n_best=n_best).lm_score == output.lm_score[0]


def test_batches_in_every_form(decoder):
    clips = [4 * torch.randn(length, 32) for length in (30, 0, 11)]
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True, padding_value=-100)
    arrays = [clip.numpy() for clip in clips]
    alone = [decoder.decode(clip, output_word_offsets=True) for clip in clips]
    expected = {field: [one[field] for one in alone] for field in alone[0]}
    mixed = [arrays[0].astype(float), clips[1].half(), clips[2].tolist()]
    for batch in (clips, padded, padded.numpy(), tuple(arrays), iter(arrays), np.array(arrays, object), mixed):
        assert decoder.batch_decode(batch, output_word_offsets=True) == expected


def test_empty_batches(decoder):
    for batch in ([], np.zeros((0, 5, 32))):
        assert decoder.batch_decode(batch, n_best=2, output_word_offsets=True).to_tuple() == ([], [], [], [])


def test_texts_and_scores_are_those_of_beam(decoder):
    logits = 4 * torch.randn(40, 32)
    logits[:, 3] = -50  # The unknown token is written in another way.
    options = {"beam_width": 20, "hotwords": ["AT"], "hotword_weight": 3, "alpha": 0.2, "token_min_logp": -7}
    expected = ranking(decoder.beam(logits[None], n_best=20, **options)[0])
    beams = decoder.decode_beams(logits, **options)
    assert_same_ranking([(text, acoustic, total) for text, _, _, acoustic, total in beams], expected, 1e-6)
    assert_same_ranking([*zip(*decoder.decode(logits, n_best=20, **options).values(), strict=True)], expected, 1e-6)


def test_beams_are_a_sequence_of_pyctcdecodes_tuples(decoder):
    beams = decoder.decode_beams(MISHEARD)
    assert beams[0][:3] == ("A CAT", None, [("A", (0, 1)), ("CAT", (4, 9))])
    assert [beam.text for beam in beams] == ["A CAT", "A KAT"]
    assert beams[::-1] == [beams[-1], beams[0]]
    assert list(pickle.loads(pickle.dumps(beams))) == list(beams)
    assert repr(beams) == repr(list(beams))
    assert decoder.decode_beams(MISHEARD, 10, -20, -5, False, ["KAT"], 9)[0].text == "A KAT"


def test_weights_do_not_stick(decoder):
    assert [decoder.decode(MISHEARD, **options).text for options in ({"alpha": 0}, {})] == ["A KAT", "A CAT"]


def test_the_unknown_token_is_written_as_pyctcdecode_writes_it(decoder):
    logits = frames(LETTERS, "A", "<unk>", "|", "<s>")[0]
    output = decoder.decode(logits, output_word_offsets=True)
    assert output.text == decoder.decode_beams(logits)[0].text == "A⁇ <s>"
    assert [offset["word"] for offset in output.word_offsets] == ["A⁇", "<s>"]


def test_a_pool_is_left_alone(decoder):
    assert decoder.batch_decode([MISHEARD], pool=object(), num_processes=3).text == ["A CAT"]


def test_mistakes_are_named(decoder):
    with pytest.raises(ValueError, match=r"one clip's logits must be \[frames, tokens\], not \(1, 10, 32\)"):
        decoder.decode(MISHEARD[None])
    with pytest.raises(ValueError, match=r"\[clips, frames, tokens\]"):
        decoder.batch_decode(MISHEARD)
    with pytest.raises(ValueError, match="clip 1 are NaN"):
        decoder.batch_decode([MISHEARD, MISHEARD * np.nan])
    with pytest.raises(ValueError, match="n_best"):
        decoder.decode(MISHEARD, n_best=0)
    with pytest.raises(TypeError, match="no option 'lm_start_state'"):
        decoder.decode_beams(MISHEARD, lm_start_state=object())


def test_the_speech_pipeline_takes_the_decoder(tmp_path):
    model, clip = talkative_model(), torch.randn(16_000)
    processor = save(tmp_path, model)
    decoder = wk.CTCDecoder.from_tokenizer(processor, write_lm(tmp_path / "lm.arpa", ["A", "BAD", "CAB", "HI"]))
    parts = {"model": model, "tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    recognize = pipeline("automatic-speech-recognition", **parts, decoder=decoder, device="cpu")
    with torch.no_grad():
        logits = model(**processor(audio=clip.numpy(), sampling_rate=16_000, return_tensors="pt")).logits[0]

    best = decoder.decode_beams(logits)[0]
    output = recognize(clip.numpy(), return_timestamps="word")
    assert output["text"] == best.text != decoder.greedy(logits[None])[0].text
    chunks = [{"text": word, "timestamp": pytest.approx((0.02 * a, 0.02 * b))} for word, (a, b) in best.word_frames]
    assert output["chunks"] == chunks
    options = {"beam_width": 8, "hotwords": ["DE"], "hotword_weight": 30}
    assert (
        recognize(clip.numpy(), decoder_kwargs=options)["text"] == decoder.decode(logits, **options).text != best.text
    )
