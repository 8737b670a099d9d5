"""Compile, with no GPU, every launch that full-size models make, and report what each needs.

    python -m tests.support.compiling 90 bfloat16 base large

This runs in a process of its own, because Triton cannot compile once it was imported as an interpreter. The models are
on the meta device, and go through the real launch code, so arguments have the types and alignment of a real launch.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import LazyDict
from triton.tools.tensor_descriptor import TensorDescriptor

import w2v2_kernels as wk
from bench.workloads import meta_model
from w2v2_kernels.ops import backend
from w2v2_kernels.ops.launch import OPTIONS, Kernel
from w2v2_kernels.ops.normalize import normalize_

from .align_launches import launch_align_kernels
from .greedy_launches import launch_greedy_kernels

MULTIPROCESSORS = {80: 108, 86: 84, 90: 132}
STREAM = 7


class Driver:
    """A Triton driver that compiles for a GPU, and keeps the arguments of each launch in place of making it."""

    def __init__(self, capability):
        self.capability, self.utils, self.launches = capability, self, []

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def get_device_properties(self, device):
        return {"max_shared_mem": 2**20}

    def load_binary(self, name, binary, shared, device):
        return None, binary, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append(arguments)


def pretend(capability):
    """From here on a launch only compiles. Returns the dictionary in which the compiled kernels collect.

    Each launch is made twice: through Triton, and by our short cut, which must hand the driver just the same.
    """
    driver, compiled, launch = Driver(capability), {}, Kernel.__call__

    def comparable(arguments):
        unique = (torch.Tensor, TensorDescriptor)
        return [id(one) if isinstance(one, unique) else one for one in arguments if not isinstance(one, LazyDict)]

    def launch_both_ways(kernel, gpu, grid, **arguments):
        launch(kernel, gpu, grid, **arguments)
        launch(kernel, gpu, grid, **arguments)
        binary = kernel.jit[grid](**arguments, **OPTIONS)
        assert comparable(driver.launches[-2]) == comparable(driver.launches[-1]), kernel.name
        settings = {name: value for name, value in arguments.items() if name.isupper() or name.startswith("num_")}
        compiled[binary.hash] = binary, settings | {"biased": arguments.get("gate") is not None}

    triton.runtime.driver.set_active(driver)
    backend.probe = lambda device: backend.Gpu(0, capability, MULTIPROCESSORS[capability])
    torch.cuda.current_device = driver.get_current_device
    torch._C._cuda_getCurrentRawStream = driver.get_current_stream
    Kernel.__call__ = launch_both_ways
    return compiled


def dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def describe(binary, settings):
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump(binary, "-res-usage")).groups())
    usage = {"kernel": binary.name, "settings": settings, "shared": binary.metadata.shared, "registers": registers}
    # Disassembling takes as long as compiling, and a kernel with no stack cannot spill.
    if not stack and "tt.dot" not in binary.asm["ttir"]:
        return usage | {"spills_in_loops": 0}
    return usage | read_code(dump(binary, "-sass"))


def read_code(listing):
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    # A loop runs from the target of a backward branch to that branch.
    branches = [(int(to[1], 16), at) for at, text in code if (to := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))]
    end = max(at for at, text in code if "EXIT" in text)
    looped = [text for at, text in code if any(first <= at <= last <= end for first, last in branches)]
    main = looped or [text for _, text in code]  # A short loop is unrolled.
    return {
        "spills_in_loops": sum(bool(re.search(r"\b(LDL|STL)\b", text)) for text in looped),
        "matrix": sorted({found[0] for text in main if (found := re.search(r"\b(HGMMA|HMMA|DMMA)", text))}),
        "wide_loads": any(re.search(r"UTMALDG|LDG\w*\.E\S*\.128", text) for _, text in code),
    }


def launch_everything(dtype, models):
    from w2v2_kernels.integrations.packed_ctc import packed_logits
    from w2v2_kernels.ops.mask_lengths.kernels import scan

    # With a float32 model, the TF32 switches are part of the launch.
    for tf32 in (False, True)[: 1 + (dtype == torch.float32)]:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        for name in models:
            # One batch is enough: a product compiles its small and its large tiles together.
            audio = wk.Audio.from_rows(torch.empty(32, 160_000, dtype=dtype, device="meta"))
            packed_logits(meta_model(name).to(dtype), audio)
    for kind in (torch.bool, torch.int32, torch.int64, dtype):
        scan(backend.probe(None), torch.empty(32, 160_000, dtype=kind, device="meta"))
    launch_greedy_kernels(dtype)
    launch_align_kernels(dtype)
    normalize_(wk.Audio.from_rows(torch.empty(32, 160_000, device="meta")))
    for name in models:
        with torch.enable_grad():
            launch_training_step(name, dtype)


def launch_training_step(name, dtype):
    """Under autocast unless in float32, with every dropout, and down to the waveform.

    Autocast passes the meta device by, so this is on the CPU. No kernel runs, and the values mean nothing.
    """
    model = wk.apply(meta_model(name).to_empty(device="cpu")).train()
    model.config.layerdrop = 0
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = model(torch.empty(1, 3600, requires_grad=True), labels=torch.ones(1, 3, dtype=torch.long)).loss
    loss.backward()
    if not getattr(model.config, "do_stable_layer_norm", False):
        # CUDA's autocast, unlike the CPU's, leaves such a model a float32 stream.
        x, norm = torch.empty(9, model.config.hidden_size, requires_grad=True), model.base_model.encoder.layer_norm
        wk.ops.layer_norm(x, norm, x.to(dtype), dropout=wk.ops.Draws(x.device)(0.1)).sum().backward()


if __name__ == "__main__":
    capability, dtype, *models = sys.argv[1:]
    compiled = pretend(int(capability))
    with torch.no_grad():
        launch_everything(getattr(torch, dtype), models)
    for binary, settings in compiled.values():
        print(json.dumps(describe(binary, settings)))
