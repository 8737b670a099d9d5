"""Every launch configuration compiles for each architecture, fits its shared memory, and spills in no loop."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import w2v2_kernels
from bench.workloads import MODELS

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
MODELS_OF = {
    "bfloat16": MODELS,
    "float16": ["wavlm"],  # It has bfloat16's settings.
    "float32": ["wavlm", "2b"],  # It compiles slowly, so the narrowest and the widest model stand for all.
}
PRODUCTS = {"_product", "_convolve", "_attention", "_attention_d_query", "_attention_d_key_value", "_correlate"}
SOURCES = "".join(path.read_text() for path in Path(w2v2_kernels.__file__).parent.rglob("*.py"))


def check(capability, dtype, models):
    command = [sys.executable, "-m", "tests.support.compiling", str(capability), dtype, *models]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=environment, text=True)
    builds = [json.loads(line) for line in output.splitlines()]

    assert {build["kernel"] for build in builds} == set(re.findall(r"^@Kernel\ndef (\w+)", SOURCES, re.MULTILINE))
    assert not [build for build in builds if build["shared"] > SHARED_BYTES[capability]]
    assert not [build for build in builds if build["spills_in_loops"] > allowed_spills(dtype, build)]
    products = [build for build in builds if build["kernel"] in PRODUCTS]
    assert not [build for build in products if build["matrix"] != [matrix_unit(capability, build)]]
    assert not [build for build in products if not build["wide_loads"]]


def allowed_spills(dtype, build):
    """One kernel spills a little, because the tiles with which it would not take twice the instructions."""
    return 32 if (dtype, build["kernel"], build["settings"]["biased"]) == ("float32", "_attention_d_query", True) else 0


def matrix_unit(capability, build):
    """Hopper's own instruction takes 64 rows, and attention's backward pass holds fewer of wide float32 heads."""
    return "HGMMA" if capability == 90 and build["settings"].get("HELD", 64) >= 64 else "HMMA"


def test_one_model_for_hopper():
    check(90, "bfloat16", ["wavlm"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", MODELS_OF)
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_target(capability, dtype):
    """sm_80 has sm_86's settings with more room, so one model stands for all there."""
    check(capability, dtype, ["wavlm"] if capability == 80 else MODELS_OF[dtype])
