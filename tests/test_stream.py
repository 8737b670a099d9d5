"""A recording decoded in pieces is the recording decoded whole."""

import gc
import subprocess
import sys
from math import nan

import pytest
import torch

from w2v2_kernels import CTCDecoder
from w2v2_kernels.ops import NonFiniteLogits

from .support.beam_cases import CASES, Case, beam, exactly
from .support.spoken import LETTERS, frames, say, write_lm

MIXED = "probabilities but for one frame"
# The logits of the other open with frames of zeros and a one, which pass for probabilities.
AMBIGUOUS = {MIXED, "ties, worst alignment"}
SOUND = {name: case for name, case in CASES.items() if not case.broken and name not in AMBIGUOUS}
BOTH_WAYS = pytest.mark.parametrize("greedy", [True, False], ids=["greedy", "beam"])


def streamed(stream, pieces):
    for piece in pieces:
        stream.feed(piece)
    return stream.finish()


@pytest.mark.parametrize("name", SOUND)
def test_beam_search_gives_the_same_bits_wherever_the_seams_are(name, tmp_path):
    case = SOUND[name]
    decoder, logits, hotwords = case.decoder(tmp_path), case.logits[0, : case.lengths[0]], case.words[: case.hotwords]
    [whole] = decoder.beam(logits[None], hotwords=hotwords, **case.options)
    for size in (1, 7, 1000):
        found = streamed(decoder.stream(hotwords=hotwords, **case.options), logits.split(size))
        assert exactly([found]) == exactly([whole])
        assert found.characters == whole.characters


@pytest.mark.parametrize("options", [beam(16), beam(30, prune_history=True, prune_history_from=700)])
def test_alignments_outlast_many_sweeps_of_the_pruned_ones(options, tmp_path):
    case = Case(lengths=(2000,), hotwords=9)
    decoder = case.decoder(tmp_path)
    found = streamed(decoder.stream(**options), case.logits[0].tensor_split([0, 3, 3, *range(10, 2000, 23)]))
    assert exactly([found]) == exactly(decoder.beam(case.logits, **options))
    assert len(found.words) > 100


def test_greedy_runs_cross_the_seams(route):
    rows = ["L", {"L": 0.9, "A": 0.1}, {"L": 0.6, "A": 0.4}, "<pad>", {"L": 0.7, "A": 0.3}, {"L": 0.8, "A": 0.2}]
    logits = frames(LETTERS, *rows, "|", "|", "A", "A").to(route.device)
    decoder = CTCDecoder(LETTERS)
    [whole] = decoder.greedy(logits)
    for seams in (list(range(11)), [2, 5, 9]):
        found = streamed(decoder.stream(greedy=True), logits[0].tensor_split(seams))
        assert found.text == "LL A"
        assert (found.words, found.characters) == (whole.words, whole.characters)


def test_a_word_and_its_context_cross_the_seams(tmp_path):
    decoder = CTCDecoder(LETTERS, lm=write_lm(tmp_path / "lm.arpa", ["THE", "CAT"]))
    logits = say(LETTERS, "THE CAT MEOWS", heard="THE KAT MEOUS")[0]
    stream = decoder.stream(hotwords=["MEOWS"], backend="cpu", threads=2)
    del decoder  # The stream keeps the tables that it reads.
    gc.collect()
    found = streamed(stream, logits.split(3))
    assert [(word.text, word.start) for word in found.words] == [("THE", 0), ("CAT", 0.16), ("MEOWS", 0.32)]


@BOTH_WAYS
def test_pieces_are_not_kept(greedy):
    stream, buffer = CTCDecoder(LETTERS).stream(greedy=greedy), torch.empty(2, len(LETTERS))
    pieces = (buffer.copy_(piece).numpy() for piece in say(LETTERS, "ONE TWO")[0].split(2))
    assert streamed(stream, pieces).text == "ONE TWO"


@BOTH_WAYS
def test_a_refused_piece_leaves_the_stream_as_it_was(greedy):
    decoder = CTCDecoder(LETTERS)
    first, second = say(LETTERS, "ONE TWO")[0].tensor_split([5])
    stream = decoder.stream(greedy=greedy)
    stream.feed(first)
    with pytest.raises(NonFiniteLogits, match="at frame 8"):
        stream.feed(second.index_fill(0, torch.tensor(3), nan))
    with pytest.raises(ValueError, match=r"must be \[frames, tokens\]"):
        stream.feed(second[None])
    with pytest.raises(ValueError, match="the logits have 9 tokens"):
        stream.feed(second[:, :9])
    with pytest.raises(ValueError, match="floating-point"):
        stream.feed(second.long())
    assert streamed(stream, [second]) == streamed(decoder.stream(greedy=greedy), [first, second])


def test_probabilities_are_not_followed_by_logits(tmp_path):
    case = CASES[MIXED]
    with pytest.raises(ValueError, match="the earlier pieces hold probabilities"):
        streamed(case.decoder(tmp_path).stream(), case.logits[0].split(7))


@BOTH_WAYS
def test_a_stream_ends_once(greedy):
    stream = CTCDecoder(LETTERS).stream(greedy=greedy)
    found = stream.finish()
    assert (found.text, found.words, found.characters) == ("", [], [])
    assert stream.finish() is found
    with pytest.raises(ValueError, match="finished"):
        stream.feed(torch.zeros(1, len(LETTERS)))


def test_options_are_checked_at_the_start():
    decoder = CTCDecoder(LETTERS)
    with pytest.raises(ValueError, match="beam_width must be"):
        decoder.stream(0)
    for options in ({"beam_width": 5}, {"hotwords": ["A"]}, {"n_best": 2}, {"alpha": 1}):
        with pytest.raises(ValueError, match="greedy decoding takes none"):
            decoder.stream(greedy=True, **options)


LONG_RECORDING = """
import sys, torch
from w2v2_kernels import CTCDecoder

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024

torch.manual_seed(0)
piece = torch.randn(1000, 500)
piece[:, 0] += 20
piece[::5, 1:4] += 20
decoder = CTCDecoder(["<pad>", "|", *(chr(0x4E00 + letter) for letter in range(498))])
for stream in (decoder.stream(greedy=True), decoder.stream(beam_prune_logp=-40, prune_history=True)):
    stream.feed(piece)
    before = peak()
    for _ in range(180):
        stream.feed(piece)
    print(len(stream.finish().text), peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_hour_needs_little_memory():
    """Its logits are 360 MB, and a step for every hypothesis that left the greedy path would be over 40."""
    done = subprocess.run([sys.executable, "-c", LONG_RECORDING], capture_output=True, text=True, check=True)
    greedy, searched = (tuple(map(int, line.split())) for line in done.stdout.splitlines())
    for letters, grown in (greedy, searched):
        assert letters > 10_000
        assert grown < 20e6
