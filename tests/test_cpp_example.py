"""examples/cpp builds with CMake alone, and writes what the Python decoder does."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from w2v2_kernels import CTCDecoder, LanguageModel

from .support.beam_cases import Case
from .support.native import ROOT
from .support.spoken import LETTERS, say, write_lm

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    # The test extra puts cmake and ninja beside Python, where PATH looks only if the environment is activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    cmake, build = shutil.which("cmake", path=path), tmp_path_factory.mktemp("cpp")
    assert cmake, "cmake is missing: install the test extra"
    # With no optimisation it compiles in half the time.
    configure = ["-G", "Ninja", "-S", ROOT / "examples/cpp", "-B", build, "-DCMAKE_BUILD_TYPE=None"]
    for arguments in (configure, ["--build", build, "-j", "1"]):
        done = subprocess.run([cmake, *arguments], env=os.environ | {"PATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return build / "decode"


def run(program, folder, labels, logits, *lm, blank="<pad>"):
    (folder / "labels.txt").write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")
    np.save(folder / "logits.npy", logits)
    command = [program, "labels.txt", blank, "logits.npy", *lm]
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")


def check_texts(program, folder, labels, logits, lms):
    """Each model must change the text, or it would not be seen to have run."""
    texts = []
    for lm in (None, *lms):
        (expected,) = CTCDecoder(labels, labels.index("<pad>"), lm=lm).beam(logits[None])
        done = run(program, folder, labels, logits, *filter(None, [lm]))
        assert (done.returncode, done.stdout, done.stderr) == (0, f"{expected.text}\n", "")
        texts.append(expected.text)
    assert texts[0] not in texts[1:]


def check_refusals(program, folder):
    logits, lm = say(LETTERS, "A CAT")[0], write_lm(folder / "lower.arpa", ["a", "cat"])
    (folder / "cut.arpa").write_text(lm.read_text()[:60])
    for message, done in {
        "is their case the same": run(program, folder, LETTERS, logits, lm),
        "cut.arpa: line": run(program, folder, LETTERS, logits, "cut.arpa"),
        "missing.arpa": run(program, folder, LETTERS, logits, "missing.arpa"),
        "the blank is not among": run(program, folder, LETTERS, logits, blank="_"),
        "float32 [frames, 31]": run(program, folder, LETTERS[:-1], logits),
        "float32 [frames, 32]": run(program, folder, LETTERS, logits.double()),
        "NaN or infinite at frame 0": run(program, folder, LETTERS, logits * torch.nan),
    }.items():
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr


@pytest.mark.slow
def test_the_example(program, tmp_path):
    """One test, so that parallel workers do not each build it."""
    for case in (Case(lengths=(300,), blank=3), Case(lengths=(300,), tokens=100)):
        lm = case.decoder(tmp_path).lm.path
        check_texts(program, tmp_path, case.labels, case.logits[0], [lm])

    lms = [FIXTURES / name for name in ("4gram.arpa", "4gram.probing.bin", "4gram.trie-qa.bin")]
    words = [word for word in LanguageModel(lms[0]).words if not word.startswith("<")]
    labels = [*LETTERS[:5], *sorted(set("".join(words)))]
    spoken = say(labels, " ".join(words[:20]))[0] / 6
    check_texts(program, tmp_path, labels, spoken + 1.5 * torch.randn_like(spoken), lms)

    assert run(program, tmp_path, LETTERS, torch.empty(0, len(LETTERS))).stdout == "\n"
    check_refusals(program, tmp_path)
