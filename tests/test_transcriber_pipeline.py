"""Reading ahead, threads and streams: order, bounded memory, and what an interruption leaves."""

import itertools
import os
import sqlite3
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch

import w2v2_kernels as wk
from w2v2_kernels.transcribe import pipeline, reading, sources, threads, windows

from .support.checkpoints import save, talkative_model
from .support.models import noise


@pytest.fixture(params=[0, 1], ids=["in turn", "a batch ahead"])
def transcriber(request, tmp_path, native, monkeypatch):
    """Three clips of 3,200 samples make a batch."""
    monkeypatch.setattr(pipeline, "batches_ahead", lambda device: request.param)
    model = talkative_model()
    yield wk.Transcriber(model.to(native.device), save(tmp_path, model), batch_frames=35)
    assert not our_threads()


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("w2v2-kernels")]


def clips(count):
    """In float64, which has the pool convert them."""
    return [clip.double().numpy() for clip in noise(*[3200] * count)]


def texts(transcripts):
    return [transcript.text for transcript in transcripts]


def watch(monkeypatch, owner, name, before):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: before() or original(*arguments))


def test_the_next_batch_is_enqueued_before_the_wait_for_this_one(transcriber, monkeypatch):
    events = []
    watch(monkeypatch, transcriber, "_logits", lambda: events.append("M"))
    watch(monkeypatch, transcriber.decoder, "greedy", lambda: events.append("D"))
    for _ in transcriber.each(clips(9)):
        events.append(".")
    assert "".join(events) == ("MMD...MD...D..." if pipeline.batches_ahead(None) else "MD..." * 3)


def test_an_endless_source_is_read_only_a_little_ahead(transcriber):
    taken = itertools.count()
    results = transcriber.each(np.zeros(3200) for _ in taken)
    next(results)
    time.sleep(0.05)
    assert our_threads()
    results.close()
    assert next(taken) <= 3 + 3 + 1 + 4  # Two batches, the clip that did not fit, and a batch's worth of audio.


def test_arrays_are_not_asked_for_early(transcriber):
    taken = itertools.count()
    with closing(transcriber.each(np.zeros(3200, np.float32) for _ in taken)) as results:
        next(results)
    assert next(taken) == 3 * (1 + pipeline.batches_ahead(None)) + 1


def test_a_slow_source_is_asked_again_only_after_its_results(transcriber, monkeypatch):
    monkeypatch.setattr(reading, "PATIENCE_SECONDS", 0.005)
    audio, found = clips(4), []

    def source():
        for count, clip in enumerate(audio):
            assert len(found) == count
            time.sleep(0.01)
            yield clip

    found.extend(transcriber.each(source()))
    assert texts(found) == texts(transcriber(audio))


def test_a_trickle_does_not_have_to_fill_a_batch(transcriber):
    transcriber.batch_frames, taken = 100_000, itertools.count()
    seconds = []
    results = transcriber.each(
        (time.sleep(reading.PATIENCE_SECONDS / 4) or np.zeros(3200) for _ in taken), progress=seconds.append
    )
    next(results)
    results.close()
    assert seconds[0] < 100 * 0.2


def test_closing_does_not_wait_for_a_blocked_read(transcriber, monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "LONG_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(threads, "CLOSING_SECONDS", 0.05)
    os.mkfifo(tmp_path / "pipe")
    results = transcriber.each([*noise(3200), tmp_path / "pipe"])
    next(results)
    with open(tmp_path / "pipe", "wb"):
        results.close()
        (blocked,) = our_threads()
        assert blocked.daemon
    blocked.join(30)


def test_a_slow_file_does_not_hold_back_those_before_it(transcriber, monkeypatch):
    monkeypatch.setattr(reading, "LONG_PATIENCE_SECONDS", 0.05)
    (clip,), seen = clips(1), threading.Event()

    class Slow:
        def __getitem__(self, key):
            assert seen.wait(30)
            return clip if key == "array" else 16_000

    results = transcriber.each([clip, Slow()])
    first = next(results)
    seen.set()
    assert texts(results) == [first.text]


def test_what_the_source_raises_comes_after_all_that_it_gave(transcriber):
    audio, found = clips(7), []

    def source():
        yield from audio
        raise OSError("the source's own")

    with pytest.raises(OSError, match="the source's own"):
        found.extend(transcriber.each(source()))
    assert texts(found) == texts(transcriber(audio))
    with pytest.raises(OSError, match="the source's own"):
        transcriber(source())


@pytest.mark.parametrize("stage", ["model", "decoder", "progress"])
def test_an_interrupt_loses_no_finished_result(transcriber, monkeypatch, stage):
    audio, found, calls = clips(15), [], itertools.count(1)
    expected = texts(transcriber(audio))

    def interrupt(*_):
        if next(calls) == 3:
            raise KeyboardInterrupt

    if stage != "progress":
        watch(
            monkeypatch, *((transcriber, "_logits") if stage == "model" else (transcriber.decoder, "greedy")), interrupt
        )
    with pytest.raises(KeyboardInterrupt):
        found.extend(transcriber.each(audio, progress=interrupt if stage == "progress" else None))
    finished = 9 + 3 * pipeline.batches_ahead(None) if stage == "progress" else 6
    assert texts(found) == expected[:finished]


def test_the_callers_state_is_its_own(transcriber):
    with closing(sqlite3.connect(":memory:")) as database:  # It refuses other threads.
        results = transcriber.each(np.zeros(size) for (size,) in database.execute("values (3200), (800)"))
        assert [torch.is_inference_mode_enabled() for _ in results] == [False, False]


def test_arrays_that_need_no_work_start_no_thread(transcriber, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("a thread was started"))
    transcriber(noise(3200)[0])
    assert len(list(transcriber.each(noise(3200, 3200)))) == 2


def test_long_recordings_take_turns_in_a_fixed_order():
    cutter, seconds = windows.Cutter.of(1, 16_000, 320), [3, 0.5, 2, 3, 0.5]
    recordings = (sources.recording(np.zeros(int(16_000 * one)), at, 16_000) for at, one in enumerate(seconds))
    found = reading.read(recordings, cutter, reading.Limits(threads=2, samples=10**6), prompt=False)
    assert "".join(str(window.recording.index) for window in found if window) == "0010202233433"


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": False}, {"beam_width": 4}], ids=str)
def test_a_gpu_that_lags_behind_the_host(tmp_path, monkeypatch, options):
    """Memory that was reused too early, or read too early, would change a text."""
    model = talkative_model()
    transcriber = wk.Transcriber(model.cuda(), save(tmp_path, model), window=1, batch_frames=120, **options)
    audio = noise(*[9000, 15_000, 4000, 50_000, 12_000, 12_000, 12_000] * 6)
    expected = texts(map(transcriber, audio))
    watch(monkeypatch, transcriber, "_logits", lambda: torch.cuda._sleep(20_000_000))
    assert texts(transcriber(audio)) == expected
    with torch.cuda.stream(torch.cuda.Stream()):
        assert texts(transcriber.each(clip.cuda() * 1 for clip in audio)) == expected


@pytest.mark.gpu
def test_results_do_not_wait_for_the_next_batch(tmp_path, monkeypatch):
    model = talkative_model()
    transcriber, audio = wk.Transcriber(model.cuda(), save(tmp_path, model), batch_frames=35), noise(*[3200] * 6)
    transcriber(audio)
    cycles = iter([1, 2_000_000_000])
    watch(monkeypatch, transcriber, "_logits", lambda: torch.cuda._sleep(next(cycles)))
    results = transcriber.each(audio)
    next(results)
    assert not torch.cuda.current_stream().query()
    assert len(list(results)) == 5
