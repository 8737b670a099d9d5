"""Audio files, through PyAV, from Python and from the command line."""

import difflib
import gzip
import io
import select
import socket
import subprocess
import sys
import tempfile
import threading
import wave
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from transformers import AutoProcessor

import w2v2_kernels as wk
from bench.workloads import CHECKPOINT
from w2v2_kernels import cli
from w2v2_kernels.check import SAMPLE
from w2v2_kernels.transcribe import AudioError, files, sources

from .support import speech
from .support.checkpoints import SAMPLE_TEXT, save, stock_text, talkative_model

FORMATS = {
    "common_voice_en_651325.mp3": "every purchase is a vote",
    "derived-mulaw-8k.wav": "derived.txt",
    "derived-vorbis-stereo-48k.ogg": "derived.txt",
    "fleurs-en-000.ogg": "fleurs-en-000.txt",
    "fleurs-es-003.ogg": "fleurs-es-003.txt",
    "markitdown.m4a": "one two three four five",
    "stereo-24bit-44k.wav": "one two three",
    "weather.mp3": "what's the weather like",
    "weather-mulaw.wav": "what's the weather like",
}


@pytest.fixture
def tiny(tmp_path):
    save(tmp_path / "tiny", talkative_model())
    return str(tmp_path / "tiny")


@pytest.fixture(scope="module")
def base():
    return wk.Transcriber.from_pretrained(CHECKPOINT, dtype=torch.float32)


def write_wav(path, samples, rate=16_000):
    """`samples` is `[samples]` or `[samples, channels]`."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 2**15).round().astype("<i2").tobytes())
    return path


def write_silent_film(path):
    with av.open(path, "w", format="avi") as container:
        stream = container.add_stream("mpeg4", rate=1, width=16, height=16)
        container.mux(stream.encode(av.VideoFrame(16, 16, "yuv420p")) + stream.encode(None))


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (8000, 1), (44_100, 2), (48_000, 9)])
def test_files_are_resampled_and_mixed(tmp_path, rate, channels):
    samples = np.zeros((rate, channels))
    samples[:, -1] = tone(rate)
    found = sources.read_file(write_wav(tmp_path / "a tone, é.wav", samples, rate), 16_000)
    assert found.shape == (16_000,)
    # The resampling filter rings where the tone starts and stops.
    np.testing.assert_allclose(found[50:-50], tone(16_000)[50:-50] / channels, atol=1e-4)


def test_files_and_arrays_keep_their_order(tiny, tmp_path):
    pcm = (3000 * torch.randn(5000)).short().numpy()
    path, silence = write_wav(tmp_path / "a.wav", pcm / 2**15), write_wav(tmp_path / "b.wav", np.zeros(0))
    transcriber = wk.Transcriber.from_pretrained(tiny, "cpu")
    whole, part = (transcript.text for transcript in transcriber([pcm, pcm[:2000]]))
    found = transcriber([path, pcm[:2000], silence, str(path)])
    assert [transcript.text for transcript in found] == [whole, part, "", whole]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "the file is empty"),
        (lambda path: path.write_text("This is not audio.\n" * 50), "cannot be decoded as audio"),
        (write_silent_film, "the file has no audio stream"),
    ],
    ids=["missing", "folder", "empty", "text", "film"],
)
def test_a_bad_file_is_named(tiny, tmp_path, make, cause):
    make(tmp_path / "bad.wav")
    with pytest.raises(AudioError, match=rf"bad\.wav: {cause}") as caught:
        wk.Transcriber.from_pretrained(tiny, "cpu")(tmp_path / "bad.wav")
    assert caught.value.partial is None


def encoded(kind, codec, seconds=6, rate=16_000, layout="mono", *, piped=False, picture=0, **options):
    """Noise after some silence, which misleads a guess at the duration. A pipe's header cannot be filled in."""
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write) if piped else file, "w", format=kind, options=options) as container:
        # At their default bit rates, noise can hang the AAC encoder of PyAV 19.2 and fail its MP3 encoder.
        stream = container.add_stream(codec, rate=rate, layout=layout, bit_rate=32_000)
        video = container.add_stream("mpeg4", rate=1, width=16, height=16) if picture else None
        samples = (3000 * torch.randn(1, seconds * rate * stream.cctx.layout.nb_channels)).short().numpy()
        samples[:, : samples.size // 4] = 0
        frame = av.AudioFrame.from_ndarray(samples, "s16", layout)
        frame.rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
        for image in [av.VideoFrame(16, 16, "yuv420p") for _ in range(picture)] + [None] * bool(picture):
            container.mux(video.encode(image))
    return file.getvalue()


def read(data):
    """The seconds that can be read, and what is said of the rest."""
    samples = 0
    try:
        for piece in files.decode(io.BytesIO(data), 16_000):
            samples += len(piece)
    except ValueError as error:
        return samples / 16_000, str(error)
    return samples / 16_000, None


CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "adts": "aac", "ogg": "libopus", "webm": "libopus"}


@pytest.mark.parametrize("kind", [*CODECS, "mp4"])
def test_a_file_that_breaks_off_is_told_from_a_whole_one(kind):
    options = {"movflags": "frag_keyframe+empty_moov", "frag_duration": "6000000"} if kind == "mp4" else {}
    data = encoded(kind, CODECS.get(kind, "aac"), **options)
    assert read(data) == (pytest.approx(6, abs=0.2), None)
    assert read(encoded(kind, CODECS.get(kind, "aac"), piped=True, **options)) == (pytest.approx(6, abs=0.2), None)
    seconds, fault = read(data[: len(data) * 2 // 3])
    assert 2.5 < seconds < 5
    assert fault == f"the file breaks off after {seconds:.1f} s"


def test_the_readable_part_comes_with_the_error(tiny, tmp_path):
    transcriber = wk.Transcriber.from_pretrained(tiny, "cpu", window=1)
    pcm = (3000 * torch.randn(80_000)).short().numpy()
    path = write_wav(tmp_path / "cut.wav", pcm / 2**15)
    data = path.read_bytes()
    for samples in (56_000, 8000):
        path.write_bytes(data[: 44 + 2 * samples])
        error, rest = transcriber.each([path, pcm[:samples]])
        assert str(error) == f"{path}: the file breaks off after {samples / 16_000} s"
        assert error.partial.text == rest.text != ""
    assert "breaks off" in transcriber.align([path], ["hi"])[0].error


def test_damage_within_a_file_is_reported_and_keeps_the_times():
    data = bytearray(encoded("matroska", "aac"))
    with av.open(io.BytesIO(data)) as container:
        for packet in list(container.demux())[50:60]:
            start = data.index(bytes(packet))
            data[start : start + packet.size] = b"\x55" * packet.size
    seconds, fault = read(data)
    assert seconds == pytest.approx(6, abs=0.1)
    assert fault.startswith("the file is damaged at 3.")


@pytest.mark.parametrize("kind", ["flac", "ogg"])
def test_a_hole_that_ffmpeg_skips_is_reported_and_keeps_the_times(kind):
    data = bytearray(encoded(kind, CODECS[kind]))
    data[len(data) // 2 : len(data) * 6 // 10] = bytes(len(data) // 10)
    seconds, fault = read(data)
    assert seconds == pytest.approx(6, abs=0.1)
    assert fault.startswith("the file is damaged at ")


def film(kind, codec, delay=lambda seconds: 0, seconds=6, picture=12):
    """A tone whose packets are moved by `delay`, and a picture a second, with B-frames."""
    file = io.BytesIO()
    with av.open(file, "w", format=kind) as container:
        video = container.add_stream("libx264", rate=1, width=64, height=64)
        audio = container.add_stream(codec, rate=16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.tile(tone(16_000), (1, seconds)), "dbl", "mono")
        frame.rate, frame.pts = 16_000, 0
        packets = audio.encode(frame) + audio.encode(None)
        for packet in packets:
            packet.pts = packet.dts = packet.pts + round(delay(packet.pts * packet.time_base) / packet.time_base)
        for shade in range(picture):
            packets += video.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), shade, np.uint8)))
        container.mux(sorted(packets + video.encode(None), key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


@pytest.mark.parametrize("kind", ["mp4", "matroska", "mpegts"])
def test_sound_keeps_its_place_beside_the_picture(kind):
    data = film(kind, "aac", lambda seconds: 2 if seconds < 3 else 5)
    samples = np.concatenate(list(files.decode(io.BytesIO(data), 16_000)))
    edges = np.flatnonzero(np.diff(np.abs(samples[: len(samples) // 800 * 800]).reshape(-1, 800).max(1) > 0.2)) / 20
    assert [*edges[:3], len(samples) / 16_000] == pytest.approx([2, 5, 8, 11], abs=0.15)


def test_a_wild_timestamp_makes_no_silence():
    data = film("matroska", "aac", lambda seconds: 0 if seconds < 3 else 10**6)
    assert read(data) == (pytest.approx(6, abs=0.2), None)


def test_sound_files_are_not_called_damaged():
    cover, title = np.random.default_rng(0).bytes(50_000), b"TAG" + b"title".ljust(125, b"\0")
    wav = bytearray(encoded("wav", "pcm_s16le"))
    size = wav.index(b"data") + 4
    wav[4:8], wav[size : size + 4] = (len(wav) + 36).to_bytes(4, "little"), len(wav).to_bytes(4, "little")
    tagged = [encoded("mp3", "libmp3lame") + b"APETAGEX" + cover, encoded("ac3", "ac3", rate=48_000) + title]
    for data in (wav, *tagged, film("mp4", "aac"), film("matroska", "aac")):
        assert read(data)[1] is None


def test_tags_need_not_be_utf8():
    wav = encoded("wav", "pcm_s16le")
    assert b"Lavf" in wav
    assert read(wav.replace(b"Lavf", "Café".encode("latin-1"), 1)) == (6, None)


def test_an_mp4_that_needs_seeking_says_so_from_a_pipe():
    pipe = SimpleNamespace(read=io.BytesIO(encoded("mp4", "aac", 30)).read, seekable=lambda: False)
    with pytest.raises(ValueError, match="cannot be read from a pipe"):
        list(files.decode(pipe, 16_000))


def test_files_are_never_decoded_in_the_main_thread(tiny, monkeypatch):
    """PyAV would swallow an interrupt there."""
    seen, decode = [], files.decode
    monkeypatch.setattr(files, "decode", lambda *given: seen.append(threading.current_thread()) or decode(*given))
    wk.Transcriber.from_pretrained(tiny, "cpu")(SAMPLE), sources.read_file(SAMPLE, 16_000)
    assert len(seen) == 2 and threading.main_thread() not in seen


@pytest.mark.parametrize("small", [2**25, 100])
def test_file_objects_are_read_when_they_are_given(tiny, tmp_path, monkeypatch, small):
    monkeypatch.setattr(sources, "_SMALL_FILE", small)
    transcriber, data = wk.Transcriber.from_pretrained(tiny, "cpu"), [encoded("wav", "pcm_s16le", 1) for _ in range(3)]

    def objects():
        with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
            for one in data:
                file.seek(0), file.write(one), file.seek(0)
                assert sources.is_one(file)
                yield file
            yield file
        yield gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data[0])[:-100]))
        yield from (bytearray(data[0]), memoryview(data[1]))

    *found, at_end, cut, first, second = transcriber.each(objects())
    assert [one.text for one in (*found, first, second)] == [one.text for one in transcriber(data + data[:2])]
    assert "seek(0)" in str(at_end) and str(cut).startswith("clip 4: Compressed file ended")
    assert transcriber(bytearray(data[0])).text == first.text


def test_sound_may_end_before_the_picture():
    assert read(encoded("matroska", "flac", 2, picture=5)) == (2, None)


@pytest.mark.parametrize("kind", ["mp3", "adts"])
def test_a_stream_may_change_its_rate_and_channels(kind):
    parts = [encoded(kind, CODECS[kind], 2, *form, piped=True) for form in ((16_000, "mono"), (44_100, "stereo"))]
    assert read(b"".join(parts * 2)) == (pytest.approx(8, abs=0.5), None)


def test_encoded_audio_in_memory_and_rows_of_datasets(tiny, tmp_path):
    transcriber, path = wk.Transcriber.from_pretrained(tiny, "cpu"), write_wav(tmp_path / "a.wav", tone(8000), 8000)
    data = path.read_bytes()
    forms = [data, io.BytesIO(data), {"bytes": data, "path": "gone.wav"}, {"audio": {"bytes": None, "path": str(path)}}]
    assert [transcriber(form) for form in forms] == [transcriber(path)] * 4
    assert transcriber(np.array([str(path)])) == [transcriber(path)]


@pytest.mark.parametrize("small", [True, False])
def test_a_generator_may_reuse_a_temporary_file(tiny, tmp_path, monkeypatch, small):
    transcriber, path = wk.Transcriber.from_pretrained(tiny, "cpu"), tmp_path / "download.wav"
    clips = (3000 * torch.randn(6, 4000)).short().numpy()
    if not small:
        monkeypatch.setattr(sources, "_SMALL_FILE", 100)

    def downloads():
        for clip in clips:
            yield write_wav(path, clip / 2**15)
            if not small:
                path.unlink()
        yield tmp_path / "missing.wav"

    *found, error = transcriber.each(downloads())
    assert [one.text for one in found] == [one.text for one in transcriber(list(clips))]
    assert str(error) == f"{tmp_path / 'missing.wav'}: No such file or directory"


def test_arrays_at_another_rate_are_resampled_as_files_are(tiny, tmp_path):
    transcriber = wk.Transcriber.from_pretrained(tiny, "cpu")
    pcm = (3000 * torch.randn(30_000)).short().numpy()
    expected = transcriber(write_wav(tmp_path / "a.wav", pcm / 2**15, 44_100)).text
    assert transcriber(pcm, sampling_rate=44_100).text == expected != transcriber(pcm).text
    assert transcriber({"array": np.stack([pcm, pcm]), "sampling_rate": 44_100}, sampling_rate=8000).text == expected
    assert transcriber(pcm[:0], sampling_rate=8000).text == ""
    with pytest.raises(ValueError, match=r"^sampling_rate must be"):
        transcriber(pcm, sampling_rate=0)


def test_a_path_is_never_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "file:a.wav", tone(16_000))
    assert len(sources.read_file("file:a.wav", 16_000)) == 16_000

    write_wav(tmp_path / "b.wav", tone(16_000))
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile b.wav\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        (tmp_path / "list.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n")
        for path in ("list.ffconcat", "list.m3u8", url):
            with pytest.raises((OSError, ValueError)):
                sources.read_file(path, 16_000)
        assert not select.select([server], [], [], 0)[0], "something connected"


def test_the_command_prints_one_text_or_a_table(tiny, tmp_path, capsys):
    path = str(write_wav(tmp_path / "a b.wav", tone(16_000)))
    sample, text = (transcript.text for transcript in wk.Transcriber.from_pretrained(tiny, "cpu")([SAMPLE, path]))
    capsys.readouterr()
    options = ["transcribe", "--model", tiny, "--device", "cpu"]
    assert cli.main([*options, path]) == 0
    assert capsys.readouterr() == (f"{text}\n", "")
    assert cli.main([*options, str(SAMPLE), "missing.wav", path]) == 1
    complaint = "w2v2-kernels: missing.wav: No such file or directory\n"
    assert capsys.readouterr() == (f"{SAMPLE}\t{sample}\n{path}\t{text}\n", complaint)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_command_transcribes_the_sample_quietly(dtype):
    command = [sys.executable, "-m", "w2v2_kernels", "transcribe", SAMPLE, "--dtype", dtype]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"{SAMPLE_TEXT}\n"
    assert "masked_spec_embed" not in done.stderr


@pytest.mark.slow
def test_every_format_transcribes(data, base):
    folder = data / "formats"
    assert {path.name for path in folder.iterdir() if path.suffix != ".txt"} == set(FORMATS)
    processor = AutoProcessor.from_pretrained(CHECKPOINT)
    said = {name: (folder / text).read_text() if text.endswith(".txt") else text for name, text in FORMATS.items()}
    for name, transcript in zip(FORMATS, base([folder / name for name in FORMATS]), strict=True):
        assert transcript.text == stock_text(base.model, processor, sources.read_file(folder / name, 16_000))
        likeness = {
            text: difflib.SequenceMatcher(None, text.lower(), transcript.text.lower(), autojunk=False).ratio()
            for text in said.values()
        }
        assert max(likeness, key=likeness.get) == said[name], (name, transcript)
        # The model is English. It spells Spanish by ear, well enough only to tell which sentence it heard.
        assert "-es-" in name or likeness[said[name]] > 0.8, (name, transcript)


@pytest.mark.slow
def test_real_speech_gives_stocks_text(data, base):
    expected = dict(list(speech.stock_texts(data).items())[:: 1 if torch.cuda.is_available() else 6])
    assert len(expected) >= 16
    found = base([data / "speech" / name for name in expected])
    assert {name: transcript.text for name, transcript in zip(expected, found, strict=True)} == expected
