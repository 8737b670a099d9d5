"""Long recordings."""

import re
import subprocess
import sys
import wave

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import w2v2_kernels as wk
from bench.workloads import CHECKPOINT
from w2v2_kernels.nn.conv_stack import count_frames
from w2v2_kernels.packing import Layout
from w2v2_kernels.transcribe import AudioError, sources, windows

from .support import speech
from .support.checkpoints import LABELS, save, talkative_model
from .support.models import noise

RATE, HOP, BLANK = 16_000, 320, LABELS.index("<pad>")
WORDS = ["BAD", "CAB", "FEED", "HI", "JIG"]


def planted(seconds):
    """Audio whose samples are the tokens of their frames, and its words with their times. A token lasts two frames."""
    random, tokens, words = np.random.default_rng(0), [], []
    while len(tokens) < 50 * seconds:
        word, start = WORDS[random.integers(len(WORDS))], len(tokens) + 2
        for letter in word:
            tokens += [BLANK, BLANK, LABELS.index(letter), LABELS.index(letter)]
        words.append((word, start / 50, len(tokens) / 50))
        tokens += [BLANK, BLANK, LABELS.index("|"), *[BLANK] * random.integers(3, 20)]
    return np.array(tokens, np.float32).repeat(HOP), words


@pytest.fixture
def reader(tmp_path):
    """A transcriber for `planted` audio. Like a real model it errs at a window's edges, and may be a frame late."""

    def logits(audio):
        clips = []
        for index, length in enumerate(audio.lengths):
            heard = audio.clip(index)[::HOP][: count_frames(length, [400], [HOP])]
            tokens = heard.nan_to_num().long().roll(next(lateness))
            tokens[:1] = tokens[-1:] = BLANK
            clips.append(20.0 * torch.nn.functional.one_hot(tokens, len(LABELS)) + 0 * heard.sum())
        return torch.cat(clips), Layout([len(clip) for clip in clips], "cpu")

    lateness = iter(np.random.default_rng(0).integers(2, size=10_000).tolist())
    model = talkative_model()
    transcriber = wk.Transcriber(model, save(tmp_path, model))
    transcriber._logits = logits
    return transcriber


def assert_within_a_frame(found, words):
    assert [word.text for word in found] == [word[0] for word in words]
    np.testing.assert_allclose([word[1:3] for word in found], [word[1:] for word in words], rtol=0, atol=0.0201)


@pytest.mark.parametrize("beam_width", [None, 4])
def test_an_hour_has_each_word_once_and_on_time(reader, beam_width):
    (audio, words), seconds = planted(3700), []
    reader.beam_width = beam_width
    assert_within_a_frame(reader(audio, progress=seconds.append).words, words)
    assert len(seconds) > 50
    assert sum(seconds) == pytest.approx(len(audio) / RATE)


def test_aligning_a_long_recording_beside_a_short_one(reader):
    recordings = [planted(3), planted(130), planted(4)]
    found = reader.align([audio for audio, _ in recordings], [" ".join(w[0] for w in words) for _, words in recordings])
    for transcript, (_, words) in zip(found, recordings, strict=True):
        assert_within_a_frame(transcript.words, words)


@pytest.mark.parametrize("beam_width", [None, 4])
def test_nan_costs_only_its_window(reader, beam_width):
    (audio, words), reader.beam_width = planted(120), beam_width
    audio[45 * RATE] = np.nan
    error, after = reader.each([audio, audio[: 5 * RATE]])
    assert isinstance(error, AudioError)
    assert str(error) == "clip 0: the audio holds NaN or infinity at 45.0 s"
    assert after.text
    for kept in (lambda word: word[2] < 40, lambda word: word[1] > 50):
        assert_within_a_frame(list(filter(kept, error.partial.words)), list(filter(kept, words)))
    assert not [word for word in error.partial.words if word.start < 48 and word.end > 42]


@settings(deadline=None, max_examples=200, derandomize=True)
@given(st.integers(0, 60_000), st.integers(2560, 20_000), st.integers(500, 70_000))
def test_windows_of_any_size_cover_every_frame_once(length, window, piece):
    samples = np.arange(length, dtype=np.float32)
    recording = sources.Recording(0, "", (samples[start : start + piece] for start in range(0, length, piece)))
    cut, joiner, joined = list(windows.Cutter.of(window / RATE, RATE, HOP).windows(recording)), windows.Joiner(), []
    for one in cut:
        assert len(one.samples) <= window
        frames = one.samples[::HOP][: count_frames(len(one.samples), [400], [HOP])]
        joined += joiner.add(one, torch.from_numpy(frames)[:, None])
    assert torch.cat(joined)[:, 0].tolist() == samples[::HOP][: count_frames(length, [400], [HOP])].tolist()
    assert sum(one.fresh for one in cut) == length
    assert len(cut) == 1 if length <= window else min(len(one.samples) for one in cut) > window / 3


@pytest.mark.parametrize(
    "overrides", [{}, {"conv_stride": (5, 2, 2, 2, 2, 2, 1)}, {"add_adapter": True}], ids=["base", "stride", "adapter"]
)
def test_a_model_that_hears_only_nearby_gives_the_same_in_windows(native, tmp_path, overrides):
    """With no attention and no statistics over time, any slip on the frame grid would change the text."""
    model = talkative_model("layer", **overrides)
    for layer in model.wav2vec2.encoder.layers:
        torch.nn.init.zeros_(layer.attention.out_proj.weight)
    processor, clips = save(tmp_path, model, normalize=False), noise(330_123, 9000, 200_000)
    whole = wk.Transcriber(model.to(native.device), processor)(clips)
    windowed = wk.Transcriber(model, processor, window=7.3, batch_frames=1000)(
        [clip.to(native.device) for clip in clips]
    )
    assert len(whole[0].text) > 20
    for ours, theirs in zip(windowed, whole, strict=True):
        assert [word[:3] for word in ours.words] == [word[:3] for word in theirs.words]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_recording(tmp_path):
    model = talkative_model()
    model.lm_head.bias.data[BLANK] = 1000  # No results to keep.
    save(tmp_path, model)
    minute, peaks = (3000 * torch.randn(60 * RATE)).short().numpy().tobytes(), []
    script = """if True:
        import pathlib, sys, w2v2_kernels as wk
        seconds = []
        wk.Transcriber.from_pretrained(sys.argv[1], "cpu")(sys.argv[2], progress=seconds.append)
        print(round(sum(seconds)), pathlib.Path("/proc/self/status").read_text())"""
    for minutes in (6, 60):
        with wave.open(str(tmp_path / "long.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            for _ in range(minutes):
                file.writeframes(minute)
        report = subprocess.check_output([sys.executable, "-c", script, tmp_path, tmp_path / "long.wav"], text=True)
        assert report.startswith(f"{60 * minutes} ")
        peaks.append(int(re.search(r"VmHWM:\s+(\d+) kB", report)[1]) / 1e3)
    print(f"peak MB: {peaks}")
    # PyTorch alone is so large that a fifth of it would hide half of the hour's 230 MB.
    assert peaks[1] < min(1.2 * peaks[0], peaks[0] + 50)


@pytest.mark.slow
def test_real_clips_joined_into_one_recording(data):
    import jiwer

    truths, separate = speech.truths(data), speech.stock_texts(data)
    clips = [sources.read_file(data / "speech" / name, RATE) for name in truths]
    transcriber = wk.Transcriber.from_pretrained(CHECKPOINT, dtype=torch.float32)
    joined, said = transcriber(torch.cat(clips)), " ".join(truths.values())
    rates = jiwer.wer(said, joined.text), jiwer.wer(list(truths.values()), [separate[name] for name in truths])
    print(f"word error rate joined {rates[0]:.4f}, separate {rates[1]:.4f}")
    assert rates[0] < rates[1] + 0.01

    # Drift would be greatest at the end. A clip alone has a frame grid of its own, so a frame's difference is none.
    starts = np.cumsum([0, *map(len, clips)]) / RATE
    for index in (0, len(clips) - 2, len(clips) - 1):
        errors = [
            min(
                (abs(other.start - starts[index] - word.start) for other in joined.words if other.text == word.text),
                default=9,
            )
            for word in transcriber(clips[index]).words
        ]
        assert np.median(errors) <= 0.02
