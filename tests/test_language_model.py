"""`LanguageModel` in a decoder: weights, the list of known words, letter case and scripts."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch

import w2v2_kernels as wk

from .support import arpa
from .support.beam_rules import assert_same_ranking, ranking
from .support.spoken import LETTERS, frames, say, write_lm

pytestmark = pytest.mark.filterwarnings("error")

FIXTURES = Path(__file__).with_name("fixtures")
CASES = [str.upper, str.lower]
WORDS = ["THE", "CAT", "SAT"]
LN_10 = math.log(10)


def alphabet(letters):
    return ["<pad>", "<s>", "</s>", "<unk>", "|", *dict.fromkeys(letters.replace(" ", ""))]


def log10(decoder, text):
    """The model's term for a text that is certain, with no weights. An unknown word has 10 taken off."""
    logits = say(decoder.vocabulary.labels, text)
    (best,) = decoder.beam(logits, alpha=1, beta=0, lm_score_boundary=False)
    assert best.text == text
    return round((best.score - best.acoustic_score) / LN_10, 3)


@pytest.fixture
def file(tmp_path):
    return write_lm(tmp_path / "lm.arpa", WORDS)


def test_it_corrects_a_misheard_word(file):
    logits = say(LETTERS, "THE CAT SAT", heard="THE KAT SAD")
    assert wk.CTCDecoder(LETTERS).beam(logits)[0].text == "THE KAT SAD"
    decoder = wk.CTCDecoder(LETTERS, lm=file)
    (best,) = decoder.beam(logits)
    assert (best.text, best.acoustic_score) == ("THE CAT SAT", pytest.approx(2 * math.log(0.4)))
    assert best.score == pytest.approx(best.acoustic_score + 0.5 * LN_10 * decoder.lm.score(best.text) + 3 * 1.5)
    assert decoder.greedy(logits)[0].text == "THE KAT SAD"


def test_a_call_overrides_the_models_weights_and_leaves_them(file):
    decoder = wk.CTCDecoder(LETTERS, lm=wk.LanguageModel(file, alpha=2, beta=7, unk_score_offset=-1))
    calls = [{}, {"alpha": 0}, {"beta": 0, "lm_score_boundary": False}, {"unk_score_offset": 0}, {"alpha": None}]
    expected = [7 - 14 * LN_10, 7, -12 * LN_10, 7 - 12 * LN_10, 7 - 14 * LN_10]
    assert [decoder.beam(say(LETTERS, "DOG"), **call)[0].score for call in calls] == pytest.approx(expected)


def test_bad_weights(file):
    with pytest.raises(TypeError, match="beam_width is not a weight"):
        wk.LanguageModel(file, beam_width=5)
    with pytest.raises(ValueError, match="alpha must be"):
        wk.LanguageModel(file, alpha=math.nan)


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_odd_models_give_finite_scores(tmp_path, alpha):
    """This one has no `<unk>`, no `</s>`, and an impossible word."""
    (tmp_path / "lm").write_text(arpa.text({("<s>",): (-99, None), ("A",): (-1, None), ("B",): (-math.inf, None)}))
    (best,) = wk.CTCDecoder(LETTERS, lm=tmp_path / "lm").beam(say(LETTERS, "A B C"), alpha=alpha)
    assert best.text == "A B C"
    assert math.isfinite(best.score)


@pytest.mark.parametrize("unigram_case", [*CASES, str.title, None])
@pytest.mark.parametrize("model_case", [*CASES, str.title])
@pytest.mark.parametrize("token_case", CASES)
def test_case_is_matched(tmp_path, token_case, model_case, unigram_case):
    labels = alphabet(token_case("THE CAT SAT K"))
    unigrams = unigram_case and map(unigram_case, WORDS[:2])
    lm = wk.LanguageModel(write_lm(tmp_path / "lm.arpa", [*map(model_case, WORDS)]), unigrams)
    decoder = wk.CTCDecoder(labels, lm=lm)
    assert [log10(decoder, token_case(word)) for word in (*WORDS, "KAT")] == [-1, -1, -11 if unigrams else -1, -15]
    logits = say(labels, token_case("THE KAT"), heard=token_case("THE CAT"))
    for case in (*CASES, str.title):
        assert decoder.beam(logits, hotwords=case("KAT"), hotword_weight=30)[0].text == token_case("THE KAT")


@pytest.mark.parametrize("model_case", CASES)
def test_tokens_in_both_cases_find_a_model_in_one(tmp_path, model_case):
    decoder = wk.CTCDecoder(alphabet("CATcat"), lm=write_lm(tmp_path / "lm.arpa", [model_case("cat")]))
    assert [log10(decoder, word) for word in ("cat", "Cat", "CAT", "cAt")] == [-1, -1, -1, -15]


def test_a_model_in_both_cases(tmp_path):
    file = write_lm(tmp_path / "lm.arpa", {"US": -3, "us": -2, "Bob": -2.5, "bob": -1.5, "Sub": -4})
    both, upper = (wk.CTCDecoder(alphabet(letters), lm=file) for letters in ("USBOusbo", "USBO"))
    assert [log10(both, word) for word in ("US", "us", "Bob", "bob", "sub")] == [-3, -2, -2.5, -1.5, -15]
    # A word that is spelled as it stands comes first, and then the likeliest.
    assert [log10(upper, word) for word in ("US", "BOB", "SUB")] == [-3, -1.5, -4]
    listed = wk.CTCDecoder(alphabet("USBOusbo"), lm=wk.LanguageModel(file, ["us", "SUB"]))
    assert [log10(listed, word) for word in ("US", "us", "Sub")] == [-13, -2, -4]


@pytest.mark.parametrize(
    ("written", "tokens"),
    [
        ("ПРИВЕТ ЁЖ", "привет ёж"),
        ("привет ёж", "ПРИВЕТ ЁЖ"),
        ("ΛΟΓΟΣ ΣΟΦΟΣ", "λογος σοφος"),
        ("λογος σοφος", "ΛΟΓΟΣ ΣΟΦΟΣ"),
        ("IŞIK İYİ", "ışık iyi"),  # noqa: RUF001
        ("ışık iyi", "IŞIK İYİ"),  # noqa: RUF001
        ("straße été", "STRASSE ÉTÉ"),
        ("日本 語", "日本 語"),
        ("مرحبا بكم", "مرحبا بكم"),
        ("नमस्ते दुनिया", "नमस्ते दुनिया"),
    ],
)
def test_other_scripts(tmp_path, written, tokens):
    file = write_lm(tmp_path / "lm.arpa", written.split())
    for unigrams in (None, written.split()):
        decoder = wk.CTCDecoder(alphabet(tokens), lm=wk.LanguageModel(file, unigrams))
        assert log10(decoder, tokens) == -2
    (best,) = wk.CTCDecoder(alphabet(tokens)).beam(say(alphabet(tokens), tokens), hotwords=written)
    assert best.score == pytest.approx(20)


def test_a_stray_turkish_letter_does_not_make_a_language_turkish(tmp_path):
    file = write_lm(tmp_path / "lm.arpa", [*("I" * n for n in range(1, 7)), "İ"])
    assert log10(wk.CTCDecoder(alphabet("i\N{LATIN SMALL LETTER DOTLESS I}"), lm=file), "ii") == -1


def test_subwords_spell_the_models_words(tmp_path):
    labels = ["<pad>", "▁c", "▁k", "at", "▁the"]
    decoder = wk.CTCDecoder(labels, lm=write_lm(tmp_path / "lm.arpa", ["THE", "CAT"]))
    assert decoder.beam(frames(labels, "▁the", {"▁c": 0.3, "▁k": 0.7}, "at"))[0].text == "the cat"


def test_a_model_that_does_not_fit_the_tokens_is_never_silent(tmp_path):
    with pytest.raises(ValueError, match=r"can spell no word of .*lm\.arpa.*'мир'"):
        wk.CTCDecoder(LETTERS, lm=write_lm(tmp_path / "lm.arpa", ["мир"]))
    with pytest.raises(ValueError, match="can spell no word"):
        wk.CTCDecoder(LETTERS, lm=write_lm(tmp_path / "lm.arpa", []))
    with pytest.warns(UserWarning, match="cannot spell most words.*'мир'"):
        wk.CTCDecoder(LETTERS, lm=write_lm(tmp_path / "lm.arpa", {"мир": -1, "OK": -3}))
    with pytest.warns(UserWarning, match="no word delimiter"):
        wk.CTCDecoder("_CAT", lm=write_lm(tmp_path / "lm.arpa", ["CAT"]))


def test_by_default_the_words_with_a_back_off_weight_are_listed(tmp_path):
    model = {("<s>",): (-99, -0.5), ("A",): (-1, None), ("B",): (-1, None), ("<s>", "A"): (-1, None)}
    for weight, expected in ((0, [-1, -11]), (None, [-1, -1])):
        (tmp_path / "lm.arpa").write_text(arpa.text(model | {("A",): (-1, weight)}))
        assert [log10(wk.CTCDecoder(LETTERS, lm=tmp_path / "lm.arpa"), word) for word in "AB"] == expected


@pytest.mark.parametrize(
    "text", ["THE\nCAT", "\ufeffTHE\r\nCAT\r\n", "THE\rCAT\r", "\n THE\t\n\nCAT \nDOG\n<s>\nTHE\n"], ids=repr
)
def test_files_of_unigrams(file, tmp_path, text):
    (tmp_path / "words").write_bytes(text.encode())
    decoder = wk.CTCDecoder(LETTERS, lm=wk.LanguageModel(file, tmp_path / "words"))
    assert [log10(decoder, word) for word in (*WORDS, "DOG")] == [-1, -1, -11, -15]


def test_unigrams_that_are_none_or_wrong(file, tmp_path):
    assert wk.LanguageModel(file, []).listed is None
    with pytest.raises(ValueError, match=r"none of the unigrams, such as 'CAT 12', is a word of .*lm\.arpa"):
        wk.LanguageModel(file, ["CAT 12", "THE 90"])
    (tmp_path / "words").write_bytes("CAT\nÉTÉ".encode("cp1252"))
    with pytest.raises(ValueError, match=r"words: byte 4: .*UTF-8"):
        wk.LanguageModel(file, tmp_path / "words")


@pytest.mark.parametrize("kind", ["probing", "trie"])
def test_a_binary_decodes_as_its_arpa_file_but_lists_nothing_itself(kind):
    text, binary = FIXTURES / "4gram.arpa", FIXTURES / f"4gram.{kind}.bin"
    assert wk.LanguageModel(binary).listed is None
    words = [word for word in wk.LanguageModel(text).words if not word.startswith("<")]
    labels = alphabet("".join(words))
    logits = say(labels, " ".join(words[:8])) / 6 + torch.randn(1, 1, len(labels))
    for unigrams in ([], words[::2]):
        decoders = (wk.CTCDecoder(labels, lm=wk.LanguageModel(file, unigrams)) for file in (binary, text))
        assert_same_ranking(*(ranking(decoder.beam(logits, n_best=5)[0]) for decoder in decoders))


def test_a_word_that_is_not_utf8_spares_the_others(file):
    file.write_bytes(file.read_bytes().replace(b"SAT", b"S\xc9T"))
    assert log10(wk.CTCDecoder(LETTERS, lm=file), "THE CAT") == -2


def test_a_deep_copy_needs_no_file_and_has_its_own_weights(file):
    decoder = wk.CTCDecoder(LETTERS, lm=file)
    file.unlink()
    clone = copy.deepcopy(decoder)
    clone.lm.weights["alpha"] = 0
    assert [one.beam(say(LETTERS, "CAT"))[0].score for one in (clone, decoder)] == pytest.approx([1.5, 1.5 - LN_10])


def test_a_pickle_names_its_file_from_any_folder_and_notices_a_change(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    pickled = pickle.dumps(wk.LanguageModel(file.name))
    monkeypatch.chdir(file.parent.parent)
    assert pickle.loads(pickled).score("THE CAT") == -3
    write_lm(file, ["DOG"])
    with pytest.raises(ValueError, match=r"lm\.arpa has changed"):
        pickle.loads(pickled)
