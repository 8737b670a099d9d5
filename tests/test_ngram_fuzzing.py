"""The n-gram readers on damaged files, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import re
import subprocess

import pytest

from .support import native

pytestmark = pytest.mark.slow

FIXTURES = native.ROOT / "tests" / "fixtures"
ROUNDS = 3000


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    sources = ["tests/native/fuzz_readers.cpp", *sorted(native.ROOT.glob("csrc/lm/*.cpp"))]
    flags = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
    return native.build(tmp_path_factory.mktemp("fuzzer"), sources, *flags)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir() if path.suffix in (".arpa", ".bin")))
def test_damaged_files_load_soundly_or_are_refused_with_a_place(fuzzer, name):
    done = subprocess.run([fuzzer, "0", str(ROUNDS), FIXTURES / name], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    outcomes = done.stdout.decode("utf-8").split("\n")[:-1]
    refusals = [outcome for outcome in outcomes if outcome != "accepted"]
    assert len(outcomes) == ROUNDS and 0.02 < len(refusals) / ROUNDS < 0.98
    place = re.compile(r"line \d+: \w" if name.endswith(".arpa") else r"byte \d+: \w")
    assert [refusal for refusal in refusals if not place.match(refusal)] == []
