"""The command line on real files: finding them, writing results, and losing nothing."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import wave
from contextlib import suppress
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import w2v2_kernels as wk
from w2v2_kernels import cli
from w2v2_kernels.check import SAMPLE
from w2v2_kernels.cli import inputs, outputs
from w2v2_kernels.transcribe import formats

from .support.checkpoints import LABELS, SAMPLE_TEXT, numbered, save, talkative_model
from .support.torchrun import ROOT

FROM_PRETRAINED = wk.Transcriber.from_pretrained


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    save(folder := tmp_path_factory.mktemp("tiny"), talkative_model())
    return str(folder)


@pytest.fixture(scope="module")
def transcriber(checkpoint):
    return FROM_PRETRAINED(checkpoint, "cpu")


@pytest.fixture(autouse=True)
def loads(tmp_path, monkeypatch, transcriber):
    """The arguments of each load of a model. The one that is loaded already stands in for it."""
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wk.Transcriber, "from_pretrained", lambda *a, **k: calls.append((a, k)) or transcriber)
    return calls


@pytest.fixture
def run(capsysbinary):
    """A command's exit status, standard output and standard error."""

    def run(command, *more):
        capsysbinary.readouterr()
        try:
            status = cli.main([*command.split(), *more])
        except SystemExit as stop:
            status = stop.code
        return status, *(stream.decode(errors="surrogateescape") for stream in capsysbinary.readouterr())

    return run


def record(*names, seconds=0.5):
    """WAV files, whatever their extensions, each of its own noise."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(os.fsencode(name))).normal(0, 3000, int(16_000 * seconds))
        with open(name, "wb") as file, wave.open(file) as audio:
            audio.setparams((1, 2, 16_000, 0, "NONE", ""))
            audio.writeframes(noise.astype("<i2").tobytes())
    return list(names)


def film(name, *, sound):
    with av.open(name, "w") as container:
        video = container.add_stream("mpeg4", rate=1, width=16, height=16)
        if sound:
            audio = container.add_stream("aac", rate=44_100, layout="mono")
            noise = np.random.default_rng(0).normal(0, 0.1, (1, 44_100)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
            frame.sample_rate = 44_100
            container.mux(audio.encode(frame) + audio.encode(None))
        container.mux(video.encode(av.VideoFrame(16, 16, "yuv420p")) + video.encode(None))


def tree(folder="."):
    """The bytes of every file, hidden ones too, but for the ledger."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != outputs.LEDGER)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def rows(transcriber, files):
    return "".join(f"{file}\t{transcript.text}\n" for file, transcript in zip(files, transcriber(files), strict=True))


def test_folders_are_searched_in_order():
    wanted = record("in/B.WAV", "in/a.Mp3", "in/deep/er/c.mkv", "in/z.flac")
    record("in/.hidden.wav", "in/._a.Mp3", "in/.git/d.wav", "in/notes.txt", "outside.wav", "other/e.ogg")
    os.mkfifo("in/pipe.wav")
    links = {"deep/loop": "..", "up": "..", "self": "self", "zeep": "deep", "zz": "../other", "zzz.wav": "gone.wav"}
    for link, target in links.items():
        os.symlink(target, f"in/{link}")
    assert inputs.find_audio(["in"]) == ([*wanted, "in/zz/e.ogg", "in/zzz.wav"], [])
    named = ["in/notes.txt", "in/.hidden.wav", "in/pipe.wav"]
    assert inputs.find_audio([*named, "in/.git"]) == ([*named, "in/.git/d.wav"], [])


def test_a_folder_prints_names_even_with_one_file(run, transcriber):
    files = record("in/a.wav")
    assert run("transcribe in") == (0, rows(transcriber, files), "")
    assert run("transcribe in/a.wav in/a.wav") == (0, rows(transcriber, files * 2), "")


def test_bad_inputs_are_named_and_the_rest_are_done(run, transcriber, monkeypatch):
    record("in/whole.wav", "locked/a.wav")
    Path("in/cut.wav").write_bytes(Path("in/whole.wav").read_bytes()[:9001])
    Path("in/cut.flac").write_bytes(SAMPLE.read_bytes()[:30])
    Path("in/empty.wav").touch()
    Path("in/text.mp3").write_text("This is not audio.\n" * 50)
    film("in/film.mp4", sound=True)
    film("in/silent.mp4", sound=False)
    os.symlink("gone.wav", "in/link.wav")
    os.mkdir("bare")
    listdir = os.listdir

    def locked(path):  # Permissions do not bind root.
        if path == "locked":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", locked)
    status, out, err = run("transcribe absent.wav bare locked in")
    (cut,) = transcriber.each("in/cut.wav")
    assert (status, out) == (1, f"in/cut.wav\t{cut.partial}\n" + rows(transcriber, ["in/film.mp4", "in/whole.wav"]))
    bad = "absent.wav bare locked in/cut.flac in/cut.wav in/empty.wav in/link.wav in/silent.mp4 in/text.mp3"
    assert [line.split(": ")[1] for line in err.splitlines()] == bad.split()
    status, out, _ = run("transcribe in/cut.wav -f jsonl")
    assert (status, json.loads(out)["error"]) == (1, str(cut))
    assert run("transcribe in/whole.wav bare")[0] == 1


@pytest.mark.parametrize(
    ("flags", "extension", "write"),
    [
        ("", "txt", lambda transcript: f"{transcript.text}\n"),
        ("-f jsonl", "jsonl", lambda transcript: formats.json_line(transcript, "a.wav")),
        ("--characters", "jsonl", lambda transcript: formats.json_line(transcript, "a.wav", characters=True)),
        ("-f srt", "srt", formats.srt),
        ("-f vtt", "vtt", formats.vtt),
    ],
)
def test_each_format_goes_to_each_place(run, transcriber, flags, extension, write):
    (transcript,) = transcriber(record("a.wav"))
    assert transcript.words and transcript.characters
    assert run(f"transcribe a.wav {flags}") == run(f"transcribe a.wav {flags} -o -") == (0, write(transcript), "")
    by_extension = flags if flags.startswith("--") else ""
    for place in (f"{flags} -o result", f"{by_extension} -o result.{extension.upper()}", f"{flags} -d new/folder"):
        assert run(f"transcribe a.wav {place}") == (0, "", "")
    names = ["a.wav", "result", f"result.{extension.upper()}", f"new/folder/a.wav.{extension}"]
    assert tree() == dict.fromkeys(names, write(transcript).encode()) | {"a.wav": Path("a.wav").read_bytes()}


def test_the_options_reach_the_transcriber(run, loads):
    record("a.wav")
    Path("a.txt").write_text("a")
    for command in ("transcribe a.wav", "align a.wav a.txt"):
        assert run(f"{command} --model m --device cuda:1 --dtype bfloat16 --language fra --window 12.5")[0] == 0
        positional, named = loads.pop()
        assert (*positional, named["target_lang"], named["window"]) == ("m", "cuda:1", "bfloat16", "fra", 12.5)


def test_two_inputs_never_share_an_output(run, transcriber):
    names = {
        "in/x/A.wav": "x/A.wav.txt",
        "in/x/a.mp3": "x/a.mp3.txt",
        "in/x/a.wav": "x/a.wav.2.txt",
        "in/y/a.wav": "y/a.wav.txt",
        "in/y/e\u0301.wav": "y/e\u0301.wav.txt",
        "in/y/é.wav": "y/é.wav.2.txt",
        "in/x/a.wav.2": "x/a.wav.2.2.txt",
    }
    texts = [f"{transcript.text}\n".encode() for transcript in transcriber(record(*names))]
    assert len(set(texts)) == len(names)
    again = ["./in/y/a.wav", os.path.abspath("in/x/a.mp3")]
    assert run("transcribe -d out in/x in/y in/x/a.wav.2", *again) == (0, "", "")
    assert tree("out") == dict(zip(names.values(), texts, strict=True))


@pytest.mark.parametrize("folder", ["in", "in/out"])
def test_results_among_the_inputs_leave_users_files_alone(run, folder):
    record("in/a.wav")
    Path("in/a.txt").write_text("the reference")
    before = tree()
    assert run(f"transcribe in -d {folder}")[0] == run(f"transcribe in -d {folder} --overwrite")[0] == 0
    after = tree()
    assert after.pop(f"{folder}/a.wav.txt") and after == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("transcribe absent.wav", "absent.wav: No such file"),
        ("transcribe a.wav b.wav -f srt", "give --output-dir"),
        ("transcribe . -o all.vtt", "give --output-dir"),
        ("transcribe a.wav -f srt --characters", "needs the format jsonl"),
        ("transcribe a.wav --resume", "--resume needs"),
        ("transcribe a.wav --window nan", "positive number of seconds"),
        ("transcribe a.wav --beam 0", "beam_width must be"),
        ("transcribe a.wav --lm absent.arpa", "absent.arpa: No such file"),
        ("transcribe a.wav --output-dir=", "the path is empty"),
        ("transcribe a.wav -o a.txt", "a.txt: the file exists. Add --overwrite"),
        ("transcribe a.wav -o a.txt --resume", "a.txt: the file does not say which recording"),
        ("transcribe b.wav -d old --resume", "old/b.wav.txt: the file is not known to be the result of b.wav"),
        ("transcribe a.wav b.wav -d old", "old/b.wav.txt: the file exists. Add --resume"),
        ("transcribe a.wav b.wav -o a.txt --resume", "a.txt, line 1: not a whole result"),
        ("transcribe a.wav b.wav -o torn.txt --resume", "torn.txt, line 2: not a whole result"),
        ("transcribe a.wav b.wav -o torn.txt -f jsonl --resume", "torn.txt, line 1: not a whole result"),
        ("transcribe a.wav -o old", "use --output-dir"),
        ("transcribe a.wav -o new/", "use --output-dir"),
        ("transcribe a.wav -o absent/a.txt", "absent: cannot write there"),
        ("transcribe a.wav -d a.txt/new", "a.txt: cannot write there"),
        ("transcribe --overwrite -o a.wav b.wav", "the name of a recording"),
        ("transcribe a.wav -o alias --overwrite", "would overwrite the input a.wav"),
        ("transcribe a.wav --lm a.txt -o a.txt --overwrite", "would overwrite the input a.txt"),
        ("align a.wav a.txt -o ./a.txt --overwrite", "would overwrite the input a.txt"),
        ("align b.wav old/b.wav.txt -d old --overwrite", "would overwrite the input old/b.wav.txt"),
        ("align a.wav a.txt -o torn.txt", "torn.txt: the file exists. Add --overwrite"),
        ("align a.wav hello", "hello: no such file. TEXT is a file"),
        ("align a.wav old", "old: Is a directory"),
        ("align a.txt a.wav", "a.wav, line 1: not UTF-8"),
        ("align absent.wav a.txt", "absent.wav: No such file"),
        ("align old a.txt", "not a folder"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(run, loads, command, message):
    record("a.wav", "b.wav")
    os.mkdir("old")
    os.link("a.wav", "alias")
    for name, text in {"a.txt": "mine\n", "old/b.wav.txt": "earlier\n", "torn.txt": "a.wav\tA\nb.wav\tB"}.items():
        Path(name).write_text(text)
    before = tree()
    status, out, err = run(command)
    assert status in (1, 2) and not out and message in err
    assert not loads and tree() == before


@pytest.mark.parametrize("place", ["-o a.wav.txt", "-d ."])
def test_overwriting_waits_for_a_result(run, transcriber, place):
    name = "a.wav.txt"
    Path("a.wav").touch()
    Path(name).write_text("earlier")
    os.chmod(name, 0o600)
    assert run(f"transcribe a.wav {place} --overwrite")[0] == 1
    assert Path(name).read_text() == "earlier"
    (transcript,) = transcriber(record("a.wav"))
    assert run(f"transcribe a.wav {place} --overwrite")[0] == 0
    assert Path(name).read_text() == f"{transcript.text}\n" and os.stat(name).st_mode & 0o777 == 0o600


def test_an_empty_file_or_a_pipe_takes_the_output(run, transcriber):
    expected = rows(transcriber, record("a.wav", "b.wav"))
    Path("empty").touch()
    assert run("transcribe a.wav b.wav -o empty")[0] == 0 and Path("empty").read_text() == expected
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE, text=True) as reader:
        assert run("transcribe a.wav b.wav -o pipe --overwrite")[0] == 0
        assert reader.communicate(timeout=10)[0] == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("place", ["-d {}", "-o {}/all.txt", "-o {}/all.jsonl"])
def test_an_interrupt_loses_nothing_and_resuming_does_the_rest(run, monkeypatch, loads, transcriber, number, place):
    files = record("in/a\tb.wav", os.fsdecode(b"in/caf\xe9.wav"), "in/d.wav", "in/é f.wav")
    os.mkdir("whole"), os.mkdir("out")
    assert run(f"transcribe in {place.format('whole')}")[0] == 0
    command, handler, writes = f"transcribe in {place.format('out')}", signal.getsignal(number), []

    def interrupted(file, data, write=outputs._write_whole):
        if not file.name.endswith(outputs.LEDGER):
            writes.append(data)
            if len(writes) == 1:
                signal.raise_signal(number)
        write(file, data)

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_write_whole", interrupted)
        patch.setattr(transcriber, "batch_frames", 60)  # Two files, and the second is finished when the signal comes.
        assert run(command)[0] == 128 + number
    assert signal.getsignal(number) == handler
    kept = b"".join(tree("out").values()).decode(errors="surrogateescape").splitlines(keepends=True)
    assert sorted(kept) == sorted(writes) and len(writes) == 2
    assert run(command)[0] == 1

    asked, each = [], transcriber.each
    monkeypatch.setattr(transcriber, "each", lambda files, **options: asked.append(files) or each(files, **options))
    assert run(f"{command} --resume") == (0, "", "w2v2-kernels: resuming: 2 of 4 files are left to do\n")
    assert asked == [files[2:]] and tree("out").keys() == tree("whole").keys()
    # Other batches may round a confidence another way.
    assert [len(data.splitlines()) for data in tree("out").values()] == [4] or tree("out") == tree("whole")
    loads.clear()
    assert run(f"{command} --resume")[0] == 0 and not loads


def test_resuming_does_not_take_another_recordings_result(run):
    record("x/a.wav", "y/a.wav")
    assert run("transcribe x -d out")[0] == 0
    status, _, err = run("transcribe y -d out --resume")
    assert status == 1 and "x/a.wav, not of y/a.wav" in err
    assert run("transcribe y -d out --overwrite")[0] == run("transcribe y -d out --resume")[0] == 0


@pytest.mark.parametrize("place", ["-d out", "-o all.txt", "-o all.jsonl"])
def test_resuming_still_counts_a_damaged_recording_as_failed(run, place):
    record("in/a.wav", "in/cut.wav")
    os.truncate("in/cut.wav", 9001)
    assert run(f"transcribe in {place}")[0] == 1
    before = tree()
    status, _, err = run(f"transcribe in {place} --resume")
    assert status == 1 and "in/cut.wav: the file breaks off" in err and tree() == before


def test_results_are_written_as_they_finish(run, monkeypatch, transcriber):
    (first, _), seen = transcriber(record("a.wav", "b.wav")), []

    def each(files, progress):
        yield first
        seen.append(Path("all.txt").read_text())
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(transcriber, "each", each)
    assert run("transcribe a.wav b.wav -o all.txt")[0] == 143
    assert seen == [Path("all.txt").read_text()] == [f"a.wav\t{first.text}\n"]


@pytest.mark.parametrize("place", ["-d out", "-o out/all.jsonl"])
def test_a_full_disk_leaves_no_half_result(run, place):
    resource = pytest.importorskip("resource")
    record("a.wav"), record("b.wav", seconds=5), os.mkdir("out")
    first = run("transcribe a.wav -f jsonl")[1]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(first) + 100, limits[1]))
    try:
        status, _, err = run(f"transcribe a.wav b.wav -f jsonl {place}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "out/" in err and "File too large" in err
    assert [json.loads(data)["file"] for data in tree("out").values()] == ["a.wav"]


def test_a_name_that_cannot_be_written_costs_one_result(run):
    record("a" * 251 + ".wav", "b.wav")
    status, _, err = run("transcribe . -d out")
    assert status == 1 and "File name too long" in err and list(tree("out")) == ["b.wav.txt"]


def test_a_file_that_appears_meanwhile_is_kept(run, monkeypatch, transcriber):
    record("a.wav")
    monkeypatch.setattr(wk.Transcriber, "from_pretrained", lambda *_, **__: Path("a.wav.txt").touch() or transcriber)
    assert run("transcribe a.wav -d .")[0] == 1 and not Path("a.wav.txt").read_text()


def test_odd_names_keep_one_line_each(run):
    names = record("in/a\tb\nc.wav", os.fsdecode(b"in/caf\xe9.wav"), "in/é 語.wav")
    status, out, _ = run("transcribe in")
    assert (status, [line.split("\t")[0] for line in out.splitlines()]) == (0, [r"in/a\tb\nc.wav", *names[1:]])
    assert [json.loads(line)["file"] for line in run("transcribe in -f jsonl")[1].encode().splitlines()] == names


def screen(data):
    """The lines that a terminal is left showing."""
    lines = []
    for line in data.decode().split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


@pytest.mark.parametrize(("paths", "bar"), [("a.wav bad.wav b.wav", " 0/3 files"), ("a.wav", "0%|")])
def test_a_terminal_gets_a_bar_that_leaves_no_trace(run, monkeypatch, paths, bar):
    termios = pytest.importorskip("termios")
    record("a.wav", "b.wav")
    Path("bad.wav").touch()
    _, out, err = run(f"transcribe {paths}")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with open(theirs, "w") as stdout, open(os.dup(theirs), "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        cli.main(["transcribe", *paths.split()])
    data = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with an error.
        while piece := terminal.read(4096):
            data += piece
    assert bar.encode() in data
    assert sorted(screen(data)) == sorted([*out.splitlines(), *err.splitlines(), ""])


WORDS = ["Bad,", "<b>cage</b>", "&", "42", "“Jig!”"]


def test_align_keeps_the_users_words_and_flags_guesses(run, transcriber):
    record("a.wav", seconds=2)
    Path("a.txt").write_text(" ".join(WORDS), encoding="utf-8")
    aligned = transcriber.align("a.wav", " ".join(WORDS))
    status, out, err = run("align a.wav a.txt")
    assert (status, out) == (0, formats.word_table(aligned)) and "words are guessed" in err
    table = [line.split("\t")[2:] for line in out.splitlines()]
    assert [row[0] for row in table] == WORDS and ["42", "guessed"] in table and ["Bad,"] in table
    assert run("align a.wav a.txt -f jsonl")[1] == formats.json_line(aligned, "a.wav")
    assert run("align a.wav a.txt -o a.vtt")[0] == run("align a.wav a.txt -d . -f srt")[0] == 0
    assert (tree()["a.vtt"].decode(), tree()["a.wav.srt"].decode()) == (formats.vtt(aligned), formats.srt(aligned))


def test_text_that_cannot_fit_is_an_error_and_writes_nothing(run):
    record("a.wav")
    Path("a.txt").write_text("bad cage " * 500)
    status, _, err = run("align a.wav a.txt -o a.srt")
    assert status == 1 and err.startswith("w2v2-kernels: a.wav: ") and not Path("a.srt").exists()


@pytest.mark.parametrize(
    "data",
    ["\ufeffUn café,\r\n\r\nplease.\r\n", "\n Un\tcafé,\rplease.", "Un\xa0café,\n\ufeffplease.\f"],
    ids=["windows", "loose", "joined"],
)
def test_text_as_people_save_it(data):
    Path("a.txt").write_bytes(data.encode())
    assert inputs.read_text("a.txt") == "Un café, please."


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Un\ncafé".encode("cp1252"), "a.txt, line 2: not UTF-8"),
        ("tea".encode("utf-16"), "a.txt, line 1: not UTF-8"),
        ("tea".encode("utf-16-le"), "a.txt: not UTF-8"),
        (b"\xef\xbb\xbf\r\n", "a.txt: the file has no words"),
    ],
)
def test_other_text_gets_a_message(data, message):
    Path("a.txt").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        inputs.read_text("a.txt")


@pytest.mark.slow
def test_a_real_process_in_an_ascii_locale_is_killed_and_keeps_its_results(tmp_path):
    accented = [label.replace("A", "É").replace("B", "語") for label in LABELS]
    save(tmp_path / "tiny", talkative_model(), vocabulary=numbered(accented))
    record("é.wav", seconds=5)
    text = FROM_PRETRAINED("tiny", "cpu")("é.wav").text
    assert not text.isascii()
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "w2v2_kernels", "transcribe", "--model=tiny", "--device=cpu", "-f", "jsonl"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *["é.wav"] * 10_000], env=os.environ | ascii_only, bufsize=0, **pipes) as process:
        first = process.stdout.readline()
        process.terminate()
        rest, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (143, b"")
    records = [json.loads(line.decode()) for line in (first + rest).splitlines()]
    assert 0 < len(records) < 10_000 and (records[0]["file"], records[0]["text"]) == ("é.wav", text)


@pytest.mark.slow
def test_the_real_checkpoint_aligns_the_sample(run, monkeypatch):
    real = cache(FROM_PRETRAINED)
    monkeypatch.setattr(wk.Transcriber, "from_pretrained", lambda name, *_, **__: real(name, dtype="float32"))
    shutil.copy(SAMPLE, "a.flac")
    Path("a.txt").write_bytes(b"\xef\xbb\xbfThis is a small sample of speech,\r\n\r\nmade by a machine.\r\n")
    heard = json.loads(run("transcribe a.flac -f jsonl")[1])
    status, out, err = run("align a.flac a.txt -f jsonl")
    aligned = json.loads(out)
    assert (status, err, heard["text"]) == (0, "", SAMPLE_TEXT)
    assert aligned["text"] == "This is a small sample of speech, made by a machine."
    times = [[word[edge] for word in result["words"] for edge in ("start", "end")] for result in (heard, aligned)]
    # The model ends with a delimiter that the text lacks, and the last letter may take its frames.
    assert times[0][:-1] == times[1][:-1] and 0 <= times[1][-1] - times[0][-1] <= 0.06
