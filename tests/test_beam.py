"""`CTCDecoder.beam` as it is called: inputs, options, hotwords, results, threads and copies."""

import copy
import math
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import w2v2_kernels as wk
from w2v2_kernels.ctc import Word, _native

from .support.beam_rules import assert_same_ranking, ranking
from .support.spoken import LETTERS, add_lm, frames, say, write_lm

WORDS = ["THE", "CAT", "SAT", "A", "AT", "ON", "IT"]


@pytest.fixture
def plain():
    return wk.CTCDecoder(LETTERS)


@pytest.fixture
def fused(tmp_path):
    return wk.CTCDecoder(LETTERS, lm=write_lm(tmp_path / "lm.arpa", WORDS))


def babble(*shape):
    return 4 * torch.randn(*shape, len(LETTERS))


def everything(decoder, *batch, **options):
    """All that a caller can read of the three best results of each clip."""
    found = decoder.beam(*batch, n_best=3, **options)
    return [(ranking(best), [one.words for one in (best, *best.alternatives)]) for best in found]


def test_alignments_of_one_text_add_up():
    logits = torch.tensor([[[0.55, 0.45]] * 2]).log()
    (best,) = wk.CTCDecoder(["_", "a"]).beam(logits, n_best=5)
    assert_same_ranking(ranking(best), [("a", *[math.log(0.6975)] * 2), ("", *[math.log(0.3025)] * 2)], 1e-6)


def test_a_blank_separates_repeats(plain):
    assert plain.beam(frames(LETTERS, "L", "L", "<pad>", "L", "|", "A"))[0].text == "LL A"


def test_delimiters_at_the_ends_and_in_a_row_change_nothing(fused):
    (tidy,), (loose,) = fused.beam(say(LETTERS, "THE CAT")), fused.beam(say(LETTERS, " THE  CAT "))
    assert (loose.text, loose.score) == ("THE CAT", pytest.approx(tidy.score, abs=1e-6))


@pytest.mark.parametrize("size", [3, 40, 10_000])
@pytest.mark.parametrize("place", ["first", "middle", "last"])
def test_the_blank_can_be_anywhere(size, place):
    labels = ["é", "語", *map(str, range(size - 3))]
    blank = {"first": 0, "middle": size // 2, "last": size - 1}[place]
    labels.insert(blank, "[PAD]")
    logits = frames(labels, "語", "語", "[PAD]", "語", "é")
    assert wk.CTCDecoder(labels, blank).beam(logits, beam_width=256)[0].text == "語語é"


@pytest.mark.parametrize("special", ["<s>", "</s>", "<unk>", "[UNK]"])
def test_special_tokens_are_written_and_are_unknown_words(tmp_path, special):
    labels = ["[PAD]", "|", "A", "Z", special]
    decoder = wk.CTCDecoder(labels, lm=write_lm(tmp_path / "lm.arpa", ["A"]))
    (found,), (unknown,) = decoder.beam(frames(labels, "A", "|", special)), decoder.beam(frames(labels, "A", "|", "Z"))
    assert (found.text, found.score) == (f"A {special}", pytest.approx(unknown.score))


def test_only_special_tokens_may_lack_logits():
    logits = say(LETTERS, "OK")
    assert wk.CTCDecoder([*LETTERS, "<mask>", "[SEP]"]).beam(logits)[0].text == "OK"
    with pytest.raises(ValueError, match=r"32 tokens.*34"):
        wk.CTCDecoder([*LETTERS, "É", "Ñ"]).beam(logits)


@pytest.mark.parametrize("fill", ["letter", torch.nan, -100])
def test_padding_is_as_the_trimmed_row(fused, fill):
    logits = babble(1, 30)
    trimmed = everything(fused, logits[:, :20])
    logits[:, 20:] = frames(LETTERS, "Z") if fill == "letter" else fill
    assert everything(fused, logits, None if fill == -100 else [20]) == trimmed


def test_each_clip_is_as_alone_padded_or_packed(fused):
    lengths = [17, 0, 60, 1, 33]
    logits = babble(5, 60)
    clips = [row[:length] for row, length in zip(logits, lengths, strict=True)]
    alone = [everything(fused, clip[None])[0] for clip in clips]
    for form in (lengths, np.array(lengths), torch.tensor(lengths)):
        assert everything(fused, logits, form) == alone
    assert everything(fused, torch.cat(clips), wk.Layout(lengths, "cpu")) == alone


def test_nothing_to_decode(plain, fused):
    assert plain.beam(babble(0, 9)) == plain.beam(babble(0, 0), []) == []
    assert plain.beam(babble(0), wk.Layout([], "cpu")) == []
    for logits in (babble(1, 0), torch.full((1, 5, 32), -100.0)):
        assert everything(plain, logits) == [([("", 0, 0)], [[]])]
        assert fused.beam(logits)[0].score == pytest.approx(-0.5 * math.log(10))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_every_float_type_of_torch(native, fused, dtype):
    logits = babble(2, 40).to(dtype)
    assert everything(fused, logits.to(native.device)) == everything(fused, logits.float())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "longdouble", ">f4"])
def test_every_float_type_of_numpy(fused, dtype):
    logits = babble(2, 40).half().float()
    array = logits.numpy().astype(dtype)
    array.flags.writeable = False
    assert everything(fused, array) == everything(fused, logits)


@pytest.mark.parametrize(
    "view",
    [
        lambda logits: logits[::2, 3::2],
        lambda logits: logits.transpose(0, 1),
        lambda logits: logits.mT.contiguous().mT,
        lambda logits: torch.cat([logits, logits], 2)[..., 5:37],
        lambda logits: logits[:1, :1].expand(3, 9, 32),
        lambda logits: logits.requires_grad_(),
        lambda logits: logits.numpy()[::-1, ::-2, ::-1],
        lambda logits: np.asfortranarray(logits),
    ],
    ids=["sliced", "time first", "tokens first", "wider rows", "expanded", "gradients", "reversed", "fortran"],
)
def test_views_are_as_dense_copies_and_stay_unchanged(fused, view):
    logits = view(babble(4, 20))
    dense = torch.tensor(logits.tolist())
    assert everything(fused, logits) == everything(fused, dense)
    assert logits.tolist() == dense.tolist()


def test_probabilities_and_their_logs_serve_as_logits(fused):
    logits = babble(1, 40)
    expected = ranking(fused.beam(logits, n_best=5)[0])
    padded = [torch.cat([logits.softmax(2), torch.full((1, 3, 32), fill)], 1) for fill in (-100.0, 0.0)]
    for form in (logits.softmax(2), logits.double().softmax(2), *padded, logits.log_softmax(2), logits + 50):
        assert_same_ranking(ranking(fused.beam(form, n_best=5)[0]), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounded_probabilities_are_still_probabilities(plain, dtype):
    rounded = babble(1, 200).softmax(2).to(dtype)
    assert_same_ranking(ranking(plain.beam(rounded)[0]), ranking(plain.beam(rounded.double().log())[0]))


def test_masked_tokens_and_huge_logits(plain):
    logits = 1000 * say(LETTERS, "OK")
    logits[..., -5:] = -torch.inf
    assert ranking(plain.beam(logits)[0]) == [("OK", pytest.approx(0, abs=1e-6), pytest.approx(0, abs=1e-6))]


@pytest.mark.parametrize(("tokens", "value"), [(7, torch.nan), (0, torch.inf), (slice(None), -torch.inf)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_broken_frame_is_named(plain, tokens, value, dtype):
    logits = babble(3, 9).to(dtype)
    logits[1:, 4:, tokens] = value
    with pytest.raises(ValueError, match="clip 1 are NaN or infinite at frame 4"):
        plain.beam(logits)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ((torch.zeros(9, 32),), r"\[clips, frames, tokens\]"),
        ((np.zeros((1, 9, 32), int),), "must be floating-point"),
        ((torch.zeros(1, 32, 9),), "9 tokens"),
        ((torch.zeros(2, 9, 32), [9, 3000]), "they count frames"),
        ((torch.zeros(2, 9, 32), [9]), "do not fit"),
        ((torch.zeros(2, 9, 32), [9, -1]), "negative"),
    ],
)
def test_bad_batches(plain, batch, cause):
    with pytest.raises(ValueError, match=cause):
        plain.beam(*batch)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("beam_width", value) for value in (0, -1, 4097, 10**20, 2.5, "wide")),
        *(("n_best", value) for value in (0, 101)),
        *(("threads", value) for value in (0, 1.5)),
        ("beam_prune_logp", 10),
        ("beam_prune_logp", math.nan),
        ("token_min_logp", math.nan),
        ("alpha", math.inf),
        ("beta", "1.5"),
        ("unk_score_offset", -math.inf),
        ("hotword_weight", math.nan),
        ("lm_score_boundary", "no"),
        ("prune_history_from", -1),
        ("backend", "tpu"),
    ],
)
def test_a_bad_value_names_its_option(plain, option, value):
    with pytest.raises(ValueError, match=f"^{option} "):
        plain.beam(babble(1, 3), **{option: value})


@pytest.mark.parametrize("option", ["beam_size", "check"])
def test_an_unknown_option_is_named(plain, option):
    with pytest.raises(TypeError, match=f"no option '{option}'"):
        plain.beam(babble(1, 3), **{option: 5})


def test_options_may_come_from_numpy(fused):
    logits = babble(1, 20)
    plain = {"beam_width": 7, "alpha": 0.25, "beta": 2, "lm_score_boundary": False, "threads": 2}
    scalars = {name: np.array(value, "f4" if name == "alpha" else None)[()] for name, value in plain.items()}
    assert everything(fused, logits, **scalars) == everything(fused, logits, **plain)


def test_the_widest_beam_is_not_capped(plain):
    (best,) = plain.beam(torch.randn(1, 4, 32), beam_width=4096, n_best=4096)
    assert 3000 < len({one.text for one in best.alternatives}) == len(best.alternatives)


def test_words_have_the_times_and_confidence_of_the_best_alignment():
    labels = ["_", "|", "a", "b"]
    rows = [{"_": 0.9, "a": 0.1}, {"a": 0.8, "_": 0.2}, {"b": 0.7, "a": 0.3}, {"_": 0.9, "b": 0.1}, "|"]
    logits = frames(labels, *rows, {"b": 0.6, "a": 0.4})
    (best,) = wk.CTCDecoder(labels, frame_seconds=0.1).beam(logits, n_best=2)
    assert best.words == [Word("ab", 0.1, 0.3, pytest.approx(0.7)), Word("b", 0.5, 0.6, pytest.approx(0.6))]
    assert best.confidence == pytest.approx(0.65)
    assert best.alternatives[0].words[1] == Word("a", 0.5, 0.6, pytest.approx(0.4))


def test_there_are_alternatives_only_on_request(plain):
    logits = babble(1, 20)
    assert [len(plain.beam(logits, n_best=n_best)[0].alternatives) for n_best in (1, 2, 9)] == [0, 1, 8]
    assert (plain.greedy(logits)[0].score, len(plain.greedy(logits)[0].alternatives)) == (None, 0)


@pytest.mark.parametrize("hotwords", [["CAT"], "CAT", ["the cat"], {"Cat"}, iter([" CAT\n", ""]), np.array(["CAT"])])
def test_hotwords_in_every_form(plain, hotwords):
    (best,) = plain.beam(say(LETTERS, "A CAT", heard="A CAP"), hotwords=hotwords)
    assert (best.text, best.score - best.acoustic_score) == ("A CAT", pytest.approx(10))


@pytest.mark.parametrize("hotwords", [[], "", [" "], ["CATS"], ["CATALOGUE"], ["AT"]])
def test_only_a_whole_hotword_keeps_its_bonus(plain, hotwords):
    (best,) = plain.beam(say(LETTERS, "CAT CAT"), hotwords=hotwords)
    assert (best.text, best.score) == ("CAT CAT", best.acoustic_score)


def test_a_hotword_outweighs_the_language_model_for_one_call(fused):
    logits = say(LETTERS, "THE KAT", heard="THE CAT")
    texts = [fused.beam(logits, hotwords=hotwords, hotword_weight=30)[0].text for hotwords in (["KAT"], None)]
    assert texts == ["THE KAT", "THE CAT"]


def test_a_hotword_that_cannot_be_spelled_is_reported_and_the_others_count(plain):
    with pytest.warns(UserWarning, match=r"cannot spell .*\['R2D2', 'café'\]"):
        (best,) = plain.beam(say(LETTERS, "CAT", heard="CAP"), hotwords=["R2D2", "cat café"])
    assert best.text == "CAT"
    with pytest.warns(UserWarning, match=r"cannot spell .*\['do', 'und'\]"):
        wk.CTCDecoder(["_", "▁un", "do"]).beam(torch.randn(1, 2, 3), hotwords=["undo", "do", "und", "un"])


@pytest.mark.parametrize("hotwords", [[1], [b"CAT"], [("CAT", 5.0)], [["CAT"]]], ids=str)
def test_hotwords_must_be_strings(plain, hotwords):
    with pytest.raises(TypeError, match="hotwords must be strings"):
        plain.beam(babble(1, 3), hotwords=hotwords)


@pytest.mark.parametrize("logits", [babble(24, 300), torch.zeros(24, 300, 32)], ids=["random", "all ties"])
def test_any_number_of_threads_gives_the_same_bits(fused, logits):
    one, *others = (everything(fused, logits, beam_width=8, threads=threads) for threads in (1, 1, 2, 5, 1000))
    assert others == [one] * 4


def test_other_threads_run_during_a_search(plain):
    """With the longest switch interval, this thread can run before the search ends only if the search lets it."""
    logits, found, searching, search = torch.randn(1, 2000, 32), [], threading.Event(), _native.search

    def announced(*arguments):
        searching.set()
        found.append(search(*arguments))
        return found[0]

    interval = sys.getswitchinterval()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(_native, "search", announced)
        sys.setswitchinterval(1000)
        try:
            future = pool.submit(plain.beam, logits)
            assert searching.wait(60)
            assert not found
        finally:
            sys.setswitchinterval(interval)
        assert future.result()[0].text


def test_concurrent_callers_keep_their_own_options(fused):
    calls = [(babble(2, 80), {"alpha": call / 20, "hotwords": ["Z" * (1 + call % 12)]}) for call in range(24)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda call: everything(fused, call[0], **call[1]), calls))
    assert together == [everything(fused, logits, **options) for logits, options in calls]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"])
def test_decoders_and_transcripts_can_be_copied(tmp_path, plain, clone):
    lm = wk.LanguageModel(write_lm(tmp_path / "lm.arpa", WORDS), WORDS[3:], alpha=0.2)
    logits = babble(2, 30)
    for decoder in (plain, wk.CTCDecoder(LETTERS, lm=lm)):
        expected = everything(decoder, logits, hotwords="CAT")
        assert everything(clone(decoder), logits, hotwords="CAT") == expected
        best = clone(decoder.beam(logits, hotwords="CAT", n_best=3))[1]
        assert (ranking(best), [one.words for one in (best, *best.alternatives)]) == expected[1]


def test_results_outlive_their_logits_and_decoder(tmp_path):
    logits = say(LETTERS, "CAT")
    (best,) = wk.CTCDecoder(LETTERS, lm=write_lm(tmp_path / "lm.arpa", WORDS)).beam(logits)
    logits.fill_(torch.nan)
    assert best.words == [Word("CAT", 0, 0.1, pytest.approx(1))]


def test_a_language_model_needs_no_other_library(tmp_path):
    add_lm(tmp_path, LETTERS, WORDS)
    script = (
        "import sys, torch, w2v2_kernels as wk; decoder = wk.CTCDecoder.from_pretrained(sys.argv[1]);"
        "logits = torch.randn(1, 9, 32); decoder.beam(logits); decoder.batch_decode(logits);"
        "print(decoder.lm.order, {'kenlm', 'pyctcdecode', 'transformers', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "2 set()\n"
