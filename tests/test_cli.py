"""The command line, as far as it goes without PyAV."""

import re
import subprocess
import sys

import pytest
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2ForPreTraining, Wav2Vec2Model

import w2v2_kernels as wk
from w2v2_kernels import check, cli, ops
from w2v2_kernels.transcribe import sources, transcriber

from .support.checkpoints import LABELS, save, talkative_model
from .support.models import stock_model
from .support.spoken import add_lm, frames, write_lm


@pytest.fixture(autouse=True)
def _noise_for_the_sample(monkeypatch):
    monkeypatch.setattr(check, "read_file", lambda path, rate: torch.randn(rate))


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "w2v2_kernels", "--help"], capture_output=True, text=True, check=True
    )
    assert "transcribe" in done.stdout
    assert not re.search(r"\b(av|numpy|torch|transformers)\b", done.stderr)


@pytest.mark.parametrize(
    ("cls", "checked"), [(Wav2Vec2ForCTC, Wav2Vec2ForCTC), (Wav2Vec2ForPreTraining, Wav2Vec2Model)]
)
def test_check_reports_back_ends_parity_and_speed(native, tmp_path, capsys, cls, checked):
    stock_model(cls=cls).save_pretrained(tmp_path)
    assert cli.main(["check", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert f"as {checked.__name__}" in out
    assert re.search(rf"^attention +{'triton' if native.triton else 'pytorch'}", out, re.MULTILINE)
    assert "Parity holds" in out
    assert len(re.findall(r"\d\.\d\dx ", out)) == 2


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_check_fails_when_an_op_is_wrong(tmp_path, capsys, monkeypatch, factor):
    stock_model().save_pretrained(tmp_path)
    attention = ops.attention
    monkeypatch.setattr(ops, "attention", lambda *args, **kwargs: factor * attention(*args, **kwargs))
    assert cli.main(["check", str(tmp_path), "--dtype", "float32"]) == 1
    assert "Parity FAILS" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["check"], ["transcribe", "a.wav", "--model"]], ids=["check", "transcribe"])
def test_mistakes_get_a_message_and_no_traceback(tmp_path, capsys, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").touch()
    save(tmp_path / "tiny", talkative_model())
    for mistake, named in (
        ([f"{tmp_path}/absent"], "absent"),
        ([str(tmp_path)], tmp_path.name),
        ([f"{tmp_path}/tiny", "--device", "abacus"], "cannot use device abacus"),
        ([f"{tmp_path}/tiny", "--device", "cuda:99"], "cannot use device cuda:99"),
    ):
        capsys.readouterr()
        assert cli.main([*command, *mistake]) == 1
        out, err = capsys.readouterr()
        assert (out, err[:14]) == ("", "w2v2-kernels: ")
        assert named in err


@pytest.fixture
def _mumbling(tmp_path, monkeypatch):
    """Every file gives the same unsure logits. The working folder has a checkpoint, and another language model."""
    save(tmp_path / "tiny", talkative_model())
    add_lm(tmp_path / "tiny", LABELS, ["A", "BAD", "CAJ"])
    write_lm(tmp_path / "other.arpa", ["a", "dab"])
    first, last, faint = {"C": 0.4, "D": 0.35, "B": 0.25}, {"D": 0.5, "B": 0.3, "E": 0.2}, {"<pad>": 0.55, "H": 0.45}
    (logits,) = frames(LABELS, first, "A", last, "|", faint, faint)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").touch()
    monkeypatch.setattr(sources, "_decoded", lambda *_: (piece for piece in [torch.randn(2000).numpy()]))
    monkeypatch.setattr(transcriber, "packed_logits", lambda *_: (logits, wk.Layout([len(logits)], "cpu")))


@pytest.mark.usefixtures("_mumbling")
@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("", "BAD"),
        ("--no-lm", "CAD"),
        ("--lm other.arpa", "DAB"),
        ("--beam 1", "CAD"),
        ("--no-lm --beam 50", "CAD H"),
        ("--no-lm --hotword bae", "BAE H"),
        ("--no-lm --hotword dab --hotword jig", "DAB H"),
    ],
)
def test_decoding_flags(capsys, flags, text):
    assert cli.main(["transcribe", "a.wav", "--model", "tiny", *flags.split()]) == 0
    assert capsys.readouterr().out == f"{text}\n"


@pytest.mark.usefixtures("_mumbling")
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--lm", "absent.arpa"], 1, "absent.arpa: No such file"),
        (["--lm", "tiny/config.json"], 1, "config.json: line 1"),
        (["--lm", "."], 1, "has no language model"),
        (["--lm", ""], 1, "lm must be"),
        (["--beam", "0"], 1, "beam_width must be from 1 to 4096"),
        (["--beam", "9" * 20], 1, "beam_width cannot be"),
        (["--hotword", "bad R2D2"], 0, r"warning: .*cannot spell.*\['R2D2'\]"),
    ],
)
def test_a_bad_decoding_flag_gets_one_line(capsys, flags, status, message):
    capsys.readouterr()
    assert cli.main(["transcribe", "a.wav", "--model", "tiny", *flags]) == status
    assert re.fullmatch(f"w2v2-kernels: .*{message}.*\n", capsys.readouterr().err)


def test_a_language_model_and_none_contradict(capsys):
    with pytest.raises(SystemExit):
        cli.main(["transcribe", "a.wav", "--lm", "other.arpa", "--no-lm"])
    assert "not allowed with" in capsys.readouterr().err
