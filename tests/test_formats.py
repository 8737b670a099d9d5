"""JSON Lines, the table of words, and subtitles. FFmpeg reads the subtitles back."""

import io
import json
import os
import random
import re
from itertools import pairwise
from pathlib import Path

import av
import pytest

from w2v2_kernels import Character, Transcript, Word
from w2v2_kernels.transcribe import formats
from w2v2_kernels.transcribe.cues import Cue, cues


def transcript_of(words, characters=()):
    return Transcript(" ".join(word.text for word in words), lambda: words, find_characters=lambda: characters)


def spoken(text, start=0.0, pace=0.3):
    """Words at an even pace. Each "_" is a pause as long as a word."""
    places = enumerate(text.split())
    return transcript_of([Word(w, start + pace * n, start + pace * (n + 0.8), 0.9) for n, w in places if w != "_"])


def played(text, kind):
    """Each cue's start and end in milliseconds, and its text with the styles that FFmpeg finds in it."""
    with av.open(io.BytesIO(text.encode()), format=kind) as container:
        return [
            (packet.pts, packet.pts + packet.duration, packet.decode()[0].ass.decode().split(",", 8)[8])
            for packet in container.demux()
            if packet.size
        ]


def test_a_json_line():
    words = [Word("Ça", 0.1 + 0.2, 0.5, 0.123456), Word('"2"', 0.5, 1.0, 0.0, True)]
    transcript = transcript_of(words, [Character("Ç", 0.3, 0.32, 0.5, 0)])
    line = formats.json_line(transcript, "é.wav")
    assert line.index("\n") == len(line) - 1 and "é.wav" in line
    assert json.loads(line) == {
        "file": "é.wav",
        "text": 'Ça "2"',
        "confidence": 0.1235,
        "words": [
            {"text": "Ça", "start": 0.3, "end": 0.5, "confidence": 0.1235, "guessed": False},
            {"text": '"2"', "start": 0.5, "end": 1.0, "confidence": 0.0, "guessed": True},
        ],
    }
    characters = json.loads(formats.json_line(transcript, "a", characters=True))["characters"]
    assert characters == [{"text": "Ç", "start": 0.3, "end": 0.32, "confidence": 0.5, "word": 0}]
    assert formats.word_table(transcript) == '0.300\t0.500\tÇa\n0.500\t1.000\t"2"\tguessed\n'


@pytest.mark.parametrize("name", [b"caf\xe9.wav", b'a\t"b"\n\\.wav'])
def test_any_name_comes_back_from_json(name):
    line = formats.json_line(spoken("a"), os.fsdecode(name)).encode()
    assert os.fsencode(json.loads(line)["file"]) == name


def test_subtitles_as_written():
    transcript = spoken("one two _ _ _ three", start=3599.7)
    assert formats.srt(transcript) == (
        "1\n00:59:59,700 --> 01:00:00,700\none two\n\n2\n01:00:01,200 --> 01:00:02,200\nthree\n\n"
    )
    assert formats.vtt(transcript) == (
        "WEBVTT\n\n00:59:59.700 --> 01:00:00.700\none two\n\n01:00:01.200 --> 01:00:02.200\nthree\n\n"
    )
    assert (formats.srt(spoken("")), formats.vtt(spoken(""))) == ("", "WEBVTT\n\n")


@pytest.mark.parametrize(("write", "kind"), [(formats.srt, "srt"), (formats.vtt, "webvtt")])
@pytest.mark.parametrize("start", [59.9996, 36_000.0, 400_000.0])
def test_times_survive_rounding_and_hours(write, kind, start):
    first = round(1000 * start)
    assert played(write(spoken("word", start)), kind) == [(first, first + 1000, "word")]


@pytest.mark.parametrize(("write", "kind"), [(formats.srt, "srt"), (formats.vtt, "webvtt")])
@pytest.mark.parametrize(
    "text", ["<i>x</i> <unk> a < b", "R&D &amp; &#65;", "a --> b ---> c", "00:00:09,000 --> 00:00:10,000", "NOTE 12"]
)
def test_text_stays_text(write, kind, text):
    written = write(spoken(text))
    assert written.count("-->") == 1
    assert [shown.replace("\u2060", "") for *_, shown in played(written, kind)] == [text]


def test_srt_breaks_up_only_what_looks_like_markup():
    assert formats.srt(spoken("R&D {c} -> a<b d\\e")).endswith("\nR&D {c} -> a<b d\\e\n\n")
    assert not re.search(r"\{\\|\\N|&lt;", formats.srt(spoken(r"{\an8} a\Nb &lt;")))


@pytest.mark.parametrize("seed", range(5))
def test_cues_are_readable_and_keep_every_word(seed):
    draw, words, now = random.Random(seed), [], 0.0
    for _ in range(1000):
        start = now + draw.choices([0, 0.04, 0.3, 0.8, 20], [20, 60, 6, 2, 1])[0]
        now = start + draw.choices([0.02, 0.3, 1.5], [10, 80, 5])[0]
        words.append(Word("x" * draw.randint(1, 14) + draw.choice(["", "", "", ",", "."]), start, now, 1.0))
    found, left = cues(transcript_of(words)), iter(words)
    for cue in found:
        assert 0 < cue.end - cue.start <= 7000 and len(cue.lines) <= 2 and max(map(len, cue.lines)) <= 42
        texts = " ".join(cue.lines).split()
        inside = [next(left) for _ in texts]
        assert [word.text for word in inside] == texts
        assert cue.start == round(1000 * inside[0].start) and cue.end >= round(1000 * inside[-1].end)
        assert all(after.start - before.end < 0.7 for before, after in pairwise(inside))
    assert next(left, None) is None and len(found) < 250
    assert all(before.end <= after.start for before, after in pairwise(found))


@pytest.mark.parametrize("join", [".", " _"], ids=["full stop", "short pause"])
def test_a_long_phrase_breaks_where_the_speaker_does(join):
    first, second = "it was the best of all times", "and it was the very worst of times and the age of wisdom too"
    assert [" ".join(cue.lines).rstrip(".") for cue in cues(spoken(f"{first}{join} {second}"))] == [first, second]


def test_a_script_without_spaces_is_cut_by_its_characters_times():
    starts = [0.2 * place + 5 * (place >= 70) for place in range(100)]
    characters = [Character("語", start, start + 0.1, 1.0, 0) for start in starts]
    found = cues(transcript_of([Word("語" * 100, 0.0, characters[-1].end, 1.0)], characters))
    assert "".join(line for cue in found for line in cue.lines) == "語" * 100
    assert all(len(line) <= 21 and cue.end - cue.start <= 7000 for cue in found for line in cue.lines)
    assert found[-1] == Cue(19_000, 24_900, ["語" * 15] * 2)


def test_a_long_word_without_characters_keeps_its_accents():
    lines = [line for cue in cues(spoken("e\u0301" * 201, pace=10)) for line in cue.lines]
    assert "".join(lines) == "e\u0301" * 201 and all(line[0] == "e" and len(line) <= 84 for line in lines)


def test_words_with_no_time_or_too_much_still_give_valid_cues():
    found = cues(transcript_of([Word("1234567890", 2.0, 2.0, 0.0, True)] * 40 + [Word("oh", 3.0, 60.0, 1.0)]))
    assert all(0 < cue.end - cue.start <= 7000 for cue in found)
    assert all(before.end <= after.start for before, after in pairwise(found))


def test_a_json_line_takes_a_path_and_keeps_the_error():
    transcript = transcript_of([])
    transcript.error = "too long"
    record = json.loads(formats.json_line(transcript, Path("a.wav")))
    assert (record["file"], record["error"]) == ("a.wav", "too long")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("— Yes. —", "No.", ["— Yes.", "— No."]),
        ("« Oui » «", "Non » *", ["« Oui »", "« Non »"]),
        ("* Well —", "no (", ["Well —", "no ("]),
    ],
)
def test_opening_marks_go_with_what_follows_and_wildcards_are_not_shown(first, second, expected):
    timed = [(text, start) for start, said in ((0, first), (5, second)) for text in said.split()]
    words = [Word(text, start, start + 1, 0.9, not text[0].isalpha()) for text, start in timed]
    assert [cue.lines[0] for cue in cues(transcript_of(words))] == expected
