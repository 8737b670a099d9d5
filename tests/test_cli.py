"""The command line, as far as it goes without PyAV."""

import re
import subprocess
import sys

import pytest
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2ForPreTraining, Wav2Vec2Model

from w2v2_kernels import check, cli, ops

from .support.checkpoints import save, talkative_model
from .support.models import stock_model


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
def test_mistakes_get_a_message_and_no_traceback(tmp_path, capsys, command):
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
