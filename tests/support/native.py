"""Builds test programs from the C++ sources, with flags that the extension is not built with."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build(tmp_path, sources, *flags):
    """The program made of `sources`, which are absolute or relative to the repository. csrc/ is on the include path."""
    sources = [ROOT / source for source in sources]
    program = tmp_path / sources[0].stem
    compiler = os.environ.get("CXX", "g++")
    command = [compiler, "-std=c++17", "-O1", "-g1", "-pthread", f"-I{ROOT / 'csrc'}", *sources, *flags, "-o", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return program


def build_library(tmp_path, sources, *flags):
    """As `build`, for a shared library."""
    return build(tmp_path, sources, "-shared", "-fPIC", *flags)
