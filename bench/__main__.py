"""Run the GPU tests and the benchmarks, offline, from a built checkout: `python -m bench [PART...]`.

Each result is saved to bench/results/ as soon as it is measured.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

_HEADLINE = "bfloat16 and not 1b"
_NO_SIZES = "--ignore=bench/test_sizes.py"
PARTS = {
    "tests": ["tests", "-m", "not slow", "-k", "not plain", "--ignore=tests/test_transcriber_files.py"],
    "weights": ["tests/test_real_weights.py"],
    "kernels": ["bench/test_kernels.py", "-k", _HEADLINE],
    "models": ["bench/test_model.py::test_half", "-k", _HEADLINE],
    "train": ["bench/test_training.py", "bench/test_ctc_loss.py", "-k", "bfloat16"],
    "float32": ["bench/test_model.py::test_float32", "bench/test_training.py::test_float32"],
    "float16": ["bench", _NO_SIZES, "-k", "float16 and not bfloat16 and not 1b"],
    "1b": ["bench", _NO_SIZES, "-k", "bfloat16 and 1b"],
    "transcribe": ["bench/test_transcribe.py", "bench/test_align.py", "-m", "gpu", "-k", "not float16 or bfloat16"],
    "families": ["bench/test_families.py"],
    "sizes": ["bench/test_sizes.py"],
    "cpu": ["bench/test_model.py", "-k", "cpu"],
    "beam": ["bench/test_beam.py", "-m", "gpu"],
    "cpu-train": ["bench/test_training.py", "-k", "cpu"],
    "cpu-transcribe": ["bench/test_transcribe.py", "bench/test_align.py", "-m", "not gpu"],
    "cpu-beam": ["bench/test_beam.py", "bench/test_loading.py", "-m", "not gpu"],
}
DEFAULT = ["tests", "weights", "kernels", "models", "train", "transcribe", "float32"]


def pytest(*arguments, **options):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, **options).returncode


def run(part):
    workers = str(max(1, min(8, (os.cpu_count() or 1) // 2)))
    if part in ("tests", "weights"):
        return pytest(*PARTS[part], "-n", workers)
    if part.startswith("cpu"):
        return pytest(*PARTS[part], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    if part in ("kernels", "models", "float16", "1b"):
        # Compiling takes most of the time. An untimed pass in parallel fills the compilers' caches.
        pytest(*PARTS[part], "-n", workers, "--benchmark-disable", capture_output=True)
    return pytest(*PARTS[part], "--benchmark-columns=median,iqr,rounds")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {list(PARTS)}; by default {DEFAULT}")
    parts = parser.parse_args().parts or DEFAULT
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    failed = []
    for part in parts:
        start = time.monotonic()
        failed += [part] * bool(run(part))
        print(f"== {part}: {time.monotonic() - start:.0f} s", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
