"""`CTCDecoder.align`: text as people write it, and the times of its words."""

import pickle
import unicodedata
from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import w2v2_kernels as wk
from w2v2_kernels.ctc import aligning
from w2v2_kernels.ops import NonFiniteLogits

from .support import speech
from .support.spoken import LETTERS, frames, say

DECODER = wk.CTCDecoder(LETTERS)
SILENCE = frames(LETTERS, *["<pad>"] * 50)


def times(words):
    return [(word.start, word.end) for word in words]


def heard(labels, tokens, blank=0):
    return frames(labels, *(row for token in tokens for row in (token, labels[blank])))


def assert_as_greedy(decoder, logits, text):
    """The logits are certain, so any other spelling than theirs would show in the confidences."""
    (aligned,), (greedy,) = decoder.align(logits, None, [text]), decoder.greedy(logits)
    assert (aligned.text, aligned.error) == (text, None)
    assert [word.text for word in aligned.words] == text.split()
    assert [word[1:] for word in aligned.words] == [word[1:] for word in greedy.words]
    assert aligned.characters == greedy.characters


@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_is_timed_as_greedy_decoding_times_it(route, packed):
    clips = [3 * torch.randn(length, 5) for length in (30, 0, 17, 1)]
    lengths, decoder = list(map(len, clips)), wk.CTCDecoder(["a", "b", "_", "|", "c"], 2, frame_seconds=0.04)
    for clip in clips:
        clip[:, 3] = -20
        clip[4:-2:5, 3] = clip[3::5, 0] = clip[5::5, 1] = 20
    if packed:
        lengths = wk.Layout(lengths, route.device, capacity=(60, 6))
        logits = torch.cat([*clips, torch.full((12, 5), torch.nan)]).to(route.device)
    else:
        logits = pad_sequence(clips, padding_value=torch.nan).to(route.device).transpose(0, 1)
        lengths = torch.tensor(lengths, device=route.device)
    greedy = decoder.greedy(logits, lengths)
    aligned = decoder.align(logits.requires_grad_(), lengths, (one.text for one in greedy))
    route.assert_ran("_align_sweep")
    assert len(greedy[0].words) > 4
    for ours, theirs in zip(aligned, greedy, strict=True):
        for a, b in zip(ours.words + ours.characters, theirs.words + theirs.characters, strict=True):
            assert a == b._replace(confidence=pytest.approx(b.confidence, rel=1e-5))


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("Hello, World!", "HELLO WORLD"),
        ("  one\r\n\r\ntwo\tthree\xa0four\n", "ONE TWO THREE FOUR"),
        ("“Don’t,” (she) said… it`s", "DON'T SHE SAID IT'S"),  # noqa: RUF001
        ("Café naïve Straße", "CAFE NAIVE STRASSE"),
        (unicodedata.normalize("NFD", "Café naïve"), "CAFE NAIVE"),
        ("Søren Łódź œuvre ﬁn İz", "SOREN LODZ OEUVRE FIN IZ"),
        ("\ufeffco\xadop *bold* U.S.A. _so_", "COOP BOLD USA SO"),
        ("<s> <pad> [UNK] a|b </s>", "S PAD UNK AB S"),
    ],
)
def test_text_as_people_write_it(text, spoken):
    assert_as_greedy(DECODER, say(LETTERS, spoken), text)


@pytest.mark.parametrize(
    ("labels", "tokens", "text"),
    [
        (["_", "|", *"aeéz-'"], "é|a-z|e'e", "É A-z E’è"),  # noqa: RUF001
        (["_", "|", *"aeé"], "éa|e", "e\u0301a e"),
        (["_", "|", "e", "\u0301"], "e\u0301|e", "É e"),
        (["_", "|", *"abAB."], "Ab|aB.", "Ab aB."),
        (["_", "|", *"a12"], "a|12", "A 12"),
        (["_", "|", *"да"], "да|ад", "Да, ад!"),
        (["_", "|", "\u1112", "\u1161", "\u11ab"], "\u1112\u1161\u11ab", "한"),
        (["_", *"你好世界"], "你好世界", "你好，世界。"),  # noqa: RUF001
        (["_", "|", "ch", "a", "c", "h"], ["ch", "a", "|", "c", "a"], "Cha ca"),
        (["_", "▁", "▁the", "▁ca", "t", "h", "e", "ts"], ["▁the", "▁ca", "ts", "▁", "h", "e"], "The cats, he"),
        (["_", "▁a", "▁ab", "bc"], ["▁a", "bc"], "abc"),
        (["[PAD]", "[UNK]", "play", "##ing", "on"], ["play", "##ing", "on"], "Playing on."),
        (["_", "▁h", "▁ə", "▁oʊ"], ["▁h", "▁ə", "▁oʊ"], "h ə oʊ"),
    ],
)
def test_vocabularies(labels, tokens, text):
    assert_as_greedy(wk.CTCDecoder(labels), heard(labels, tokens), text)


@pytest.mark.parametrize("blank", [0, 2, 3])
def test_the_blank_is_anywhere_and_spells_nothing(blank):
    labels = ["a", "|", "b"]
    labels.insert(blank, "-")
    assert_as_greedy(wk.CTCDecoder(labels, blank), heard(labels, "aa|b", blank), "-aa b-")


def test_words_with_no_delimiter_between_them():
    labels = ["_", *"你好世界"]
    (aligned,) = wk.CTCDecoder(labels).align(heard(labels, "你好好世界"), None, ["你好 好 X界"])
    assert [(*word[:3], word.guessed) for word in aligned.words] == [
        ("你好", 0, 0.06, False),
        ("好", 0.08, 0.1, False),
        ("X界", 0.12, 0.18, True),
    ]
    assert [f"{one.text}{one.word}" for one in aligned.characters] == ["你0", "好0", "好1", "界2"]


def test_subwords_that_cannot_spell_a_word():
    labels = ["_", "▁a", "▁go", "bc", "o"]
    (aligned,) = wk.CTCDecoder(labels).align(heard(labels, ["▁go", "▁a", "o", "▁a"]), None, ["go cb12 a"])
    assert times(aligned.words) == [(0, 0.02), (0.04, 0.1), (0.12, 0.14)]
    assert [word.guessed for word in aligned.words] == [False, True, False]


def test_phonemes_want_phonemes():
    labels = ["_", "▁h", "▁e", "▁oʊ"]
    bad, good = wk.CTCDecoder(labels).align(heard(labels, labels[1:]).expand(2, -1, -1), None, ["hello", "h e , oʊ"])
    assert "phonemes" in bad.error
    assert "'hello'" in bad.error
    assert times(good.words) == [(0, 0.02), (0.04, 0.06), (0.06, 0.06), (0.08, 0.1)]


def test_tokens_that_the_model_lacks_spell_nothing():
    decoder = wk.CTCDecoder(["_", "e", "é"], spare=["é"])
    assert_as_greedy(decoder, heard(["_", "e"], "e"), "é")
    assert_as_greedy(decoder, heard(["_", "e", "é"], "é"), "é")


@pytest.mark.parametrize("text", ["well-known", "well—known", "well/known", "well--known"])
def test_a_dash_parts_the_speech_but_not_the_word(text):
    (aligned,) = DECODER.align(say(LETTERS, "WELL KNOWN"), None, [text])
    assert aligned.words == [(text, 0, 0.38, 1, False)]


def test_digits_punctuation_and_case_with_silence_around(route):
    """The neighbours' letters all occur in the numbers too."""
    spoken = ["TEN", "IN", "NINETEEN TEN", "NINE", "", "AND", "THIRD", "SIX"]
    text = ["10", "in", "1910,", "Nine", "—", "&", "3rd", "$6."]
    logits = torch.cat([SILENCE[:, :10], say(LETTERS, " ".join(filter(None, spoken)) + " "), SILENCE[:, :10]], 1)
    (aligned,) = DECODER.align(logits.to(route.device), None, [" ".join(text)])
    assert [word.text for word in aligned.words] == text
    assert [word.guessed for word in aligned.words] == [True, False, True, False, True, True, True, True]
    said = times(DECODER.greedy(logits.to(route.device))[0].words)
    assert times(aligned.words) == [*said[:2], (said[2][0], said[3][1]), said[4], (said[4][1],) * 2, *said[5:]]
    assert [word.confidence for word in aligned.words] == pytest.approx([0, 1, 0, 1, 0, 0, 1, 0])


def test_what_is_not_spoken_stays_out_of_the_silence():
    logits = torch.cat([SILENCE, say(LETTERS, "HI THERE"), SILENCE], 1)
    logits[..., LETTERS.index("'")] += torch.rand(logits.shape[1])
    (aligned,) = DECODER.align(logits, None, ["— 1. ‘Hi there’ [2] ..."])  # noqa: RUF001
    assert times(aligned.words) == [(1, 1), (1, 1), (1, 1.06), (1.12, 1.3), (1.3, 1.3), (1.3, 1.3)]
    assert [word.guessed for word in aligned.words] == [True, True, False, False, True, True]
    assert aligned.words[2].confidence == 1


def test_two_numbers_part_at_the_pause():
    logits = torch.cat([say(LETTERS, "TWO TEN "), SILENCE, say(LETTERS, "SIX TEN")], 1)
    assert times(DECODER.align(logits, None, ["210 610"])[0].words) == [(0, 0.26), (1.32, 1.58)]


def test_a_star_takes_speech_that_the_text_lacks():
    (aligned,) = DECODER.align(say(LETTERS, "READ BY ANN AN END THE END"), None, ["* An end *"])
    assert times(aligned.words) == [(0, 0.42), (0.48, 0.54), (0.6, 0.7), (0.76, 1.02)]


def test_texts_with_nothing_to_spell(route):
    logits = torch.cat([SILENCE[:, :5], say(LETTERS, "HI"), SILENCE[:, :5]], 1).expand(5, -1, -1).to(route.device)
    aligned = DECODER.align(logits, None, ["", "hi", "?! …", "你好", " \n"])
    assert [one.error for one in aligned] == [None] * 5
    assert [one.words for one in aligned] == [
        [],
        [("hi", 0.1, 0.16, pytest.approx(1), False)],
        [("?!", 0, 0, 0, True), ("…", 0, 0, 0, True)],
        [("你好", 0.1, 0.16, 0, True)],
        [],
    ]
    assert DECODER.align(logits[:0], None, []) == []
    assert DECODER.align(logits[:1], [0], ["."])[0].words == [(".", 0, 0, 0, True)]


@pytest.mark.parametrize("padding", ["lengths", -100])
def test_a_text_too_long_for_its_audio(route, padding):
    """Equal letters need a blank between them, but not across clips."""
    clips, texts = say(LETTERS, "OOH").repeat(5, 1, 1), ["ooh", "ho", "ooh", "a", "o" * 99]
    lengths = [3, 2, 4, 0, 6]
    alone = [DECODER.align(clips[at : at + 1, : lengths[at]], None, [texts[at]])[0] for at in (1, 2)]
    if padding != "lengths":
        clips[torch.arange(6) >= torch.tensor(lengths)[:, None]], lengths = padding, None
    aligned = DECODER.align(clips.to(route.device), lengths, texts)
    assert [one.text for one in aligned] == texts
    assert aligned[0].error == "the text is too long for its audio: it needs 4 frames, and there are 3"
    assert [one.error is None for one in aligned] == [False, True, True, False, False]
    assert aligned[0].words == aligned[0].characters == []
    assert [times(one.words) for one in (*aligned[1:3], *alone)] == [[(0, 0.04)], [(0, 0.08)]] * 2


def test_a_clip_past_the_limit(monkeypatch):
    monkeypatch.setattr(aligning, "MAX_FRAMES", 5)
    long, short = DECODER.align(say(LETTERS, "OOH").expand(2, -1, -1), [6, 5], ["ooh"] * 2)
    assert long.error == "the clip has 6 frames, and the limit for alignment is 5"
    assert times(short.words) == [(0, 0.1)]


def test_bad_arguments():
    logits = say(LETTERS, "A")
    with pytest.raises(TypeError, match="not one string"):
        DECODER.align(logits, None, "a")
    with pytest.raises(TypeError, match="clip 0 must be a string, not NoneType"):
        DECODER.align(logits, None, [None])
    with pytest.raises(ValueError, match="2 texts for 1 clips"):
        DECODER.align(logits, None, ["a", "b"])
    with pytest.raises(ValueError, match="do not fit"):
        DECODER.align(logits, [3], ["a"])
    with pytest.raises(ValueError, match="the logits have 9 tokens"):
        DECODER.align(logits[..., :9], None, ["a"])
    with pytest.raises(NonFiniteLogits):
        DECODER.align(logits * torch.nan, None, ["a"])


def test_arrays_and_pickling():
    logits = say(LETTERS, "A B")
    (aligned,) = DECODER.align(logits.double().numpy(), np.array([6]), np.array(["a b"]))
    assert pickle.loads(pickle.dumps(aligned)) == pickle.loads(pickle.dumps(DECODER)).align(logits, None, ["a b"])[0]


@settings(deadline=None, max_examples=150, derandomize=True, database=None)
@given(
    st.lists(st.text(st.characters() | st.sampled_from(" a'b-1*"), max_size=20), max_size=3),
    st.sampled_from([LETTERS, ["_", "a", "b", "'"], ["_", "▁", "▁a", "ab", "b'", "-"], ["_", "▁a", "▁b"], ["_"]]),
)
def test_any_text_gives_every_word_in_order(texts, labels):
    logits = 3 * torch.randn(len(texts), 40, len(labels), generator=torch.Generator().manual_seed(0))
    for text, aligned in zip(texts, wk.CTCDecoder(labels).align(logits, None, texts), strict=True):
        assert [word.text for word in aligned.words] == ([] if aligned.error else text.split())
        edges = [0, *(edge for span in times(aligned.words) for edge in span), 0.8]
        assert edges == sorted(edges)
        assert all(word.guessed or word.end > word.start for word in aligned.words)
        for character in aligned.characters:
            assert aligned.words[character.word].start <= character.start < aligned.words[character.word].end


@pytest.fixture(scope="module")
def real(data):
    labels, logits = speech.logits(data)
    truths = speech.truths(data)
    return wk.CTCDecoder(labels), list(map(torch.from_numpy, logits.values())), [truths[name] for name in logits]


@pytest.mark.slow
def test_real_speech_against_torchaudio(real, native):
    functional = pytest.importorskip("torchaudio.functional")
    decoder, clips, texts = real
    labels = decoder.vocabulary.labels
    aligned = decoder.align(pad_sequence(clips, batch_first=True).to(native.device), list(map(len, clips)), texts)
    native.assert_ran("_align_sweep")
    for logits, text, ours in zip(clips, texts, aligned, strict=True):
        targets = torch.tensor([[labels.index(letter) for letter in text.replace(" ", "|")]])
        tokens, scores = functional.forced_align(logits.log_softmax(1)[None], targets)
        spans = [span for span in functional.merge_tokens(tokens[0], scores[0]) if labels[span.token] != "|"]
        expected = [(labels[span.token], span.start, span.end) for span in spans]
        assert [(one.text, round(50 * one.start), round(50 * one.end)) for one in ours.characters] == expected


@pytest.mark.slow
def test_real_words_keep_their_times_beside_numbers(real):
    """Every fifth word is written as a number."""
    decoder, clips, texts = real
    batch = pad_sequence(clips, batch_first=True), list(map(len, clips))
    hidden = [" ".join("12" if at % 5 == 0 else word for at, word in enumerate(text.split())) for text in texts]
    known, found = ([word for one in decoder.align(*batch, each) for word in one.words] for each in (texts, hidden))
    close = np.abs(np.subtract(times(known), times(found))).max(1) < 0.03
    guessed = np.array([word.guessed for word in found])
    assert guessed.tolist() == [word.text == "12" for word in found]
    assert close[~guessed].mean() > 0.99
    assert close[guessed].mean() > 0.95


@pytest.mark.slow
def test_a_chapter_of_four_hours(real, native):
    """The star gives each clip alone the delimiter that follows it in the chapter."""
    decoder, clips, texts = real
    starred = [f"{text} *" for text in texts]
    alone = decoder.align(pad_sequence(clips, batch_first=True), list(map(len, clips)), starred) * 15
    origins = accumulate((len(clip) / 50 for clip in clips * 15), initial=0)
    expected = [np.add(times(one.words[:-1]), origin) for one, origin in zip(alone, origins, strict=False)]
    (chapter,) = decoder.align(torch.cat(clips * 15)[None].to(native.device), None, ["\n".join(texts * 15)])
    assert (np.abs(times(chapter.words) - np.concatenate(expected)).max(1) < 0.001).mean() > 0.995
