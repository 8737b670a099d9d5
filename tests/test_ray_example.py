"""examples/ray_transcribe.py, on a Ray of its own that talks to nothing but this machine's loopback address."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import w2v2_kernels as wk
from w2v2_kernels.check import SAMPLE

from .support.checkpoints import save, talkative_model
from .support.torchrun import ROOT

LAUNCHER = """
import runpy, sys, ray
del sys.argv[0]
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100_000_000, _temp_dir=sys.argv.pop())
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    ray.shutdown()
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray[data]")
def test_an_unreadable_file_costs_only_its_own_row(tmp_path):
    save(tmp_path / "tiny", talkative_model())
    (folder := tmp_path / "in" / "deep").mkdir(parents=True)
    good = [shutil.copy(SAMPLE, folder / name) for name in ("a.flac", "c é.flac")]
    (bad := folder / "b.wav").write_text("This is not audio.\n" * 50)
    # Even with usage statistics off, Ray asks the clouds' metadata servers where it is, unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # By default its workers starve beside other tests.
        # Otherwise it listens on the address by which it would reach a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with tempfile.TemporaryDirectory() as sockets:  # Their paths must be short.
        example = [ROOT / "examples" / "ray_transcribe.py", "in", "out", "--model", "tiny"]
        command = [sys.executable, "-c", LAUNCHER, *example, sockets]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    lines = [line for path in (tmp_path / "out").iterdir() for line in path.read_bytes().splitlines()]
    rows = {Path(row.pop("file")): row for row in map(json.loads, lines)}
    assert len(lines) == 3
    assert rows.pop(bad)["error"].startswith(f"{bad}: cannot be decoded as audio")
    text = wk.Transcriber.from_pretrained(tmp_path / "tiny")(SAMPLE).text
    assert text and rows == {path: {"text": text, "error": ""} for path in good}
