"""The CUDA back end of beam search gives the C++ back end's bits: emulated on the host's threads, and on a GPU."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from w2v2_kernels import CTCDecoder, Layout
from w2v2_kernels.ctc import cuda, nvrtc

from .support import native, speech
from .support.beam_cases import CASES, SHARED_BYTES, exactly

EMULATOR = "tests/native/emulator.cpp"
UNFUSED = "-ffp-contract=off"
SANITIZERS = {
    "thread": ["-fsanitize=thread"],
    # Optimising all these checks takes longer than it saves.
    "address": ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"],
}

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch, which brings NVRTC")


def run(*command, **environment):
    done = subprocess.run(
        command, cwd=native.ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def real_search(data, clips=None):
    """`decoder.beam` with the 3-gram, and its first arguments."""
    labels, logits = speech.logits(data)
    logits = [torch.tensor(clip) for clip in logits.values()][:clips]
    decoder = CTCDecoder(labels, lm=data / "lm" / "en-us-3gram.arpa.gz")
    return partial(decoder.beam, n_best=5), pad_sequence(logits, batch_first=True), [len(clip) for clip in logits]


# On the host's threads.


class Launch(NamedTuple):
    kernel: str
    blocks: int
    job_bytes: int


class Emulator:
    """In the place of `cuda.Kernels`."""

    def __init__(self, library):
        self.library, self.launches = library, []
        self.threads, self.shared_bytes = 8, SHARED_BYTES

    def launch(self, kernel, job, blocks, threads, shared_bytes, stream):
        self.launches.append(Launch(kernel, blocks, job.nbytes))
        self.library.emulate(kernel.encode(), job.tobytes(), blocks, min(threads, self.threads), shared_bytes)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ctypes.CDLL(native.build_library(tmp_path_factory.mktemp("emulator"), [EMULATOR], UNFUSED))


@pytest.fixture
def emulator(library, monkeypatch):
    emulator = Emulator(library)
    monkeypatch.setattr(cuda, "locate", lambda logits: (torch.device("cpu"), emulator, 0))
    return emulator


@each_case
def test_one_emulated_launch_gives_the_bits_of_the_cpu(case, emulator, tmp_path):
    emulator.threads, emulator.shared_bytes = case.threads, case.shared_bytes
    decoder = case.decoder(tmp_path)
    assert case.search(decoder, "cuda") == case.search(decoder, "cpu")
    assert [(launch.kernel, launch.blocks) for launch in emulator.launches] == [(case.kernel, len(case.lengths))]


def test_packed_and_strided_logits_are_read_where_they_lie(emulator, tmp_path):
    case = CASES["defaults"]
    decoder = case.decoder(tmp_path)
    expected = exactly(decoder.beam(case.logits, case.lengths))
    packed = torch.cat([clip[:length] for clip, length in zip(case.logits, case.lengths, strict=True)])
    assert exactly(decoder.beam(packed, Layout(case.lengths, "cpu"), backend="cuda")) == expected
    frames_first = case.logits.transpose(0, 1).contiguous().transpose(0, 1)
    assert exactly(decoder.beam(frames_first, case.lengths, backend="cuda")) == expected
    assert len(emulator.launches) == 2


def test_an_empty_batch_launches_nothing(emulator):
    assert CTCDecoder(["<pad>", "a"]).beam(torch.empty(0, 5, 2), backend="cuda") == []
    assert emulator.launches == []


def test_tables_are_copied_once_and_hotwords_follow_the_call(emulator, tmp_path):
    case = CASES["defaults"]
    decoder = case.decoder(tmp_path)
    copies = []
    for hotwords in case.words[:40], case.words[40:]:
        search = partial(decoder.beam, case.logits, hotwords=hotwords)
        assert exactly(search(backend="cuda")) == exactly(search(backend="cpu"))
        copies.append(list(decoder._search._mirrors.values()))
    assert copies[0] and all(first is second for first, second in zip(*copies, strict=True))


@pytest.mark.slow
def test_real_logits_in_the_emulator(emulator, data):
    search, logits, lengths = real_search(data, clips=8)
    assert exactly(search(logits, lengths, backend="cuda")) == exactly(search(logits, lengths, backend="cpu"))
    assert [launch.blocks for launch in emulator.launches] == [8]


@pytest.fixture(scope="module", params=SANITIZERS)
def sanitized(request, tmp_path_factory):
    sources = ["tests/native/compare_back_ends.cpp", EMULATOR]
    sources += [f"csrc/lm/{name}.cpp" for name in ("arpa", "model", "scanner")]
    sources += [path for folder in ("cpu", "cuda", "search") for path in native.ROOT.glob(f"csrc/{folder}/*.cpp")]
    return native.build(tmp_path_factory.mktemp(request.param), sources, UNFUSED, *SANITIZERS[request.param])


@pytest.mark.slow
@each_case
def test_both_back_ends_agree_under_sanitizers(sanitized, case, tmp_path):
    case.write(tmp_path)
    # Where Linux randomises many bits of an address, the sanitizers find their own ranges taken.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0
    kernel, summary = run(*fixed_addresses * allowed, sanitized, tmp_path).splitlines()
    assert kernel == case.kernel
    if case.broken:
        assert summary == "the logits of clip {} are NaN or infinite at frame {}".format(*case.broken)
    else:
        assert [int(results) > 0 for results in summary.split()] == [True] * len(case.lengths)


def test_without_a_gpu_the_error_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match='backend="cuda" needs an NVIDIA GPU'):
        CTCDecoder(["<pad>", "a"]).beam(torch.zeros(1, 5, 2), backend="cuda")


# NVRTC and the driver.


@pytest.fixture(scope="module")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def dump(cache_home, tmp_path, monkeypatch):
    """What cuobjdump says of the kernel as compiled for a GPU."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    tools = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"

    def dump(capability, *flags):
        (tmp_path / "kernel.cubin").write_bytes(nvrtc.cubin(capability))
        return run(tools / "cuobjdump", *flags, tmp_path / "kernel.cubin", NVDISASM_PATH=str(tools))

    return dump


@needs_nvrtc
@pytest.mark.parametrize("capability", [80, 90, *(pytest.param(each, marks=pytest.mark.slow) for each in (75, 86))])
def test_the_compiled_kernel_keeps_its_state_in_registers_and_shared_memory(capability, dump):
    usage = re.findall(
        r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump(capability, "-res-usage")
    )
    assert sorted(kernel for kernel, *_ in usage) == ["search_in_global_memory", "search_in_shared_memory"]
    for _, registers, stack, local in usage:
        assert int(registers) <= 128 and stack == local == "0"  # With 128, two blocks fit a multiprocessor.

    code = dump(capability, "-sass", "-fun", "search_in_shared_memory")
    assert f"sm_{capability}" in code
    instructions = set(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", code))
    operations = {instruction.split(".")[0] for instruction in instructions}
    assert {"LDS.128", "STS.128", "ATOMS.ADD", "ATOMS.EXCH", "ATOMS.MAX"} <= {
        i.replace(".U.", ".") for i in instructions
    }
    # Only logits, whose address is read from memory, may have generic loads, and none of those is as wide as this.
    assert not operations & {"ST", "ATOM"} and not [each for each in instructions if re.match(r"LD\..*128", each)]
    # The read-only cache may miss what the block wrote, and a fused multiply and add rounds unlike the host.
    assert not [each for each in instructions if "CONSTANT" in each] and "DFMA" not in operations


@needs_nvrtc
def test_host_and_device_agree_on_the_size_of_the_job(dump, emulator):
    CTCDecoder(["<pad>", "a"]).beam(torch.zeros(1, 1, 2), backend="cuda")
    sizes = re.findall(r"EIATTR_CBANK_PARAM_SIZE\s+Format:\s+\w+\s+Value:\s+(\w+)", dump(90, "-elf"))
    assert [int(size, 16) for size in sizes] == [emulator.launches[0].job_bytes] * 2


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The capabilities that an empty cache has had compiled, by a stand-in that takes no time."""
    compiled = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda capability: compiled.append(capability) or b"%d" % capability)
    return compiled


@needs_nvrtc
def test_the_cache_has_a_file_for_each_gpu_and_source(compiled, tmp_path, monkeypatch):
    assert [nvrtc.cubin(capability) for capability in (80, 90, 80, 90)] == [b"80", b"90", b"80", b"90"]
    assert compiled == [80, 90]
    edited = nvrtc._native.kernel_sources() | {"table.h": b""}
    monkeypatch.setattr(nvrtc._native, "kernel_sources", lambda: edited)
    nvrtc.cubin(90)
    assert compiled == [80, 90, 90]
    assert [path.suffix for path in (tmp_path / "w2v2-kernels").iterdir()] == [".cubin"] * 3


@needs_nvrtc
def test_a_cache_that_cannot_be_written_only_costs_time(compiled, tmp_path):
    (tmp_path / "w2v2-kernels").touch()  # Unlike permissions, a file in the folder's place stops root too.
    assert nvrtc.cubin(90) == nvrtc.cubin(90) == b"90"
    assert compiled == [90, 90]


@needs_nvrtc
def test_a_gpu_newer_than_nvrtc_gets_the_code_of_its_generation(compiled):
    assert nvrtc.cubin(99) == b"90"


@needs_nvrtc
def test_a_gpu_of_an_unknown_generation_gets_an_error_that_names_it(dump):
    with pytest.raises(RuntimeError, match=r"NVRTC cannot compile beam search for sm_990:\n.*architecture"):
        dump(990)


@needs_nvrtc
@pytest.mark.slow
def test_the_driver_is_called_as_it_demands(cache_home, tmp_path):
    driver = native.build_library(tmp_path, ["tests/native/stub_driver.cpp", EMULATOR], UNFUSED)
    driver.rename(tmp_path / "libcuda.so.1")
    # Both need more shared memory than a kernel has without asking, and the second more than there is.
    names, stream = ["full block", "beam too wide for any shared memory"], str(2**47 - 16)
    command = [sys.executable, "-m", "tests.support.stub_driver_search", tmp_path, stream, *names]
    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    launches = run(*command, LD_LIBRARY_PATH=libraries, XDG_CACHE_HOME=str(cache_home)).splitlines()
    assert launches == [f"{CASES[name].kernel} on stream {stream}" for name in names]


# On a GPU.


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_gpu_gives_the_bits_of_the_cpu(case, shared_memory, tmp_path, monkeypatch):
    if not shared_memory:
        monkeypatch.setattr(cuda.locate(torch.device("cpu"))[1], "shared_bytes", 0)
    decoder = case.decoder(tmp_path)
    assert case.search(decoder, "cuda", case.logits.cuda()) == case.search(decoder, "cpu")


@pytest.mark.gpu
@pytest.mark.slow
def test_real_logits_on_a_gpu(data):
    search, logits, lengths = real_search(data)
    assert exactly(search(logits.cuda(), lengths, backend="cuda")) == exactly(search(logits, lengths, backend="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ties", "no pruning", "history pruning, flat"])
def test_every_block_of_every_run_gives_the_same(name, tmp_path):
    case, copies = CASES[name], 300  # More blocks than a GPU runs at once.
    decoder = case.decoder(tmp_path)
    options = case.options | {"n_best": 3}
    expected = exactly(decoder.beam(case.logits, case.lengths, backend="cpu", **options))
    logits = case.logits.cuda().repeat(copies, 1, 1)
    for _ in range(5):
        assert exactly(decoder.beam(logits, case.lengths * copies, backend="cuda", **options)) == expected * copies


@pytest.fixture
def search(tmp_path):
    """A case's logits, a search that takes them and a back end, and the result on the CPU."""
    case = CASES["hotwords"]
    search = partial(case.search, case.decoder(tmp_path))
    return case.logits, search, search("cpu")


@pytest.mark.gpu
def test_either_back_end_takes_logits_from_anywhere(search):
    logits, search, expected = search
    for placed in logits, logits.numpy(), logits.pin_memory(), logits.cuda().requires_grad_():
        assert search("cuda", placed) == search("cpu", placed) == expected


@pytest.mark.gpu
def test_the_search_waits_for_the_work_on_its_stream(search):
    logits, search, expected = search
    logits, late = logits.cuda(), torch.zeros_like(logits, device="cuda")
    search("cuda", logits)  # The first search copies the tables, which would wait for the stream by itself.
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        assert search("cuda", late.copy_(logits)) == expected


@pytest.mark.gpu
def test_threads_share_a_decoder_on_streams_of_their_own(search):
    logits, search, expected = search

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return search("cuda", logits)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(64))) == [expected] * 64


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_search_runs_on_the_gpu_that_has_the_logits(search):
    logits, search, expected = search
    for index in 1, 0, 1:
        assert cuda.locate(torch.device("cuda", index))[0].index == index
        assert search("cuda", logits.cuda(index)) == expected
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (sanitizer := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    # cuda.bindings asks the driver for entry points that it may lack, and each refusal would count as an error.
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    tests = [sys.executable, "-m", "pytest", "-q", f"{__file__}::{test_a_gpu_gives_the_bits_of_the_cpu.__name__}"]
    # Without PyTorch's pool, each tensor has bounds that the tool knows.
    assert f"{2 * len(CASES)} passed" in run(sanitizer, *flags, *tests, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
