"""Sweep the kernels' launch settings on this GPU, and rank them beside the ones in use.

    python -m bench.tune                          # every family, at the sizes of base and large
    python -m bench.tune attention --models 1b 2b --dtype float16
    python -m bench.tune --dry-run                # with no GPU: compile one variant of each family for an H100

Each ranking goes to results/tuning/ as soon as it is measured. A winner then belongs in its kernel's `tiles`.
"""

import argparse
import json
import os
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from multiprocessing import get_context
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_leaves
from transformers import Wav2Vec2Config
from triton.backends.compiler import GPUTarget

from w2v2_kernels.ops import backend
from w2v2_kernels.ops.launch import OPTIONS, Kernel
from w2v2_kernels.parity import relative_error

from . import records, workloads
from .counting import H100
from .tuning_cases import FAMILIES, Setting, Size

SHOWN = 5
_worker = {}


def size_of(name):
    config = Wav2Vec2Config(**workloads.MODELS[name])
    return Size(
        name, config.hidden_size, config.num_attention_heads, config.conv_dim[0], config.num_conv_pos_embeddings,
        config.num_conv_pos_embedding_groups, config.feat_extract_norm == "layer",
        {batch: workloads.frames(batch) for batch in workloads.SECONDS},
    )  # fmt: skip


def compile_all(gpu, dtype, families, sizes, chosen=slice(None)):
    """Fill Triton's cache from one process per core. Returns why each variant that does not compile fails.

    Args:
        chosen: Which of a family's variants at one size.
    """
    workers = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(workers, get_context("spawn"), _only_compile, (gpu, dtype, sizes)) as pool:
        listed = pool.map(_variants, *zip(*[(family, size.name) for family in families for size in sizes], strict=True))
        jobs = [job for some in listed for job in some[chosen]]
        print(f"Compiling {len(jobs)} variants in {workers} processes", flush=True)
        return {job: reason for job, reason in zip(jobs, pool.map(_compile, jobs), strict=True) if reason}


def _only_compile(gpu, dtype, sizes):
    """A worker never touches the GPU. Its tensors are on the meta device, and a launch stops once it has compiled."""
    target = GPUTarget("cuda", gpu.capability, 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    backend.probe = lambda device: gpu
    Kernel.__call__ = lambda kernel, gpu, grid, **arguments: kernel.jit.warmup(grid=grid, **arguments, **OPTIONS)
    _worker.update({size.name: (Setting(gpu, torch.device("meta"), dtype), size) for size in sizes})


@cache
def _cases(family, model):
    return dict(FAMILIES[family](*_worker[model]))


def _variants(family, model):
    return [(family, model, case, variant) for case, tried in _cases(family, model).items() for variant in tried]


def _compile(job):
    family, model, case, variant = job
    try:
        _cases(family, model)[case][variant]()
    except Exception as error:
        return _reason(error)


def _reason(error):
    """Triton's messages quote the source first."""
    return f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]


def gpu_microseconds(run, rounds=9):
    """With a cold L2. The GPU is held up first, so that it never waits for the host in between."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(rounds)]
    larger_than_l2 = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(20_000_000)
    for start, end in events:
        larger_than_l2.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events)


@contextmanager
def _poisoned():
    """In this mode new tensors hold NaN. Else a variant could leave the last one's results in place, and pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def rank(variants, dtype, timer=gpu_microseconds):
    """The times of the variants that agree with the first, fastest first, and why the others have none."""
    times, failed, expected = {}, {}, None
    # Float32 convolutions are in TF32, which has float16's precision.
    limit = 2 * torch.finfo(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16).eps
    for name, run in variants.items():
        try:
            with _poisoned():
                found = [one.flatten() for one in tree_leaves(run())]
        except triton.runtime.OutOfResources as error:
            if expected is None:
                raise
            failed[name] = _reason(error)
            continue
        expected = expected or found
        errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
        if all(error <= limit for error in errors):
            times[name] = timer(run)
        else:
            failed[name] = f"WRONG RESULT, with relative errors of {', '.join(f'{error:.1e}' for error in errors)}"
    ranked = {name: times[name] for name in sorted(times, key=times.get)}
    return {"present": next(iter(variants)), "us": ranked, "failed": failed}


def describe(title, ranking):
    times, present = ranking["us"], ranking["present"]
    lines = [f"\n{title}: {len(times)} timed, {len(ranking['failed'])} failed"]
    for place, (name, time) in enumerate(times.items(), 1):
        if place <= SHOWN or name == present or "=" not in name:
            gain = times.get(present, torch.nan) / time
            lines.append(f"{place:4} {time:9.1f} us {gain:5.2f}x  {name}{'  <- in use' * (name == present)}")
    return "\n".join(lines + [f"     {name}: {why}" for name, why in ranking["failed"].items() if "WRONG" in why])


def sweep(on, families, sizes, path, broken, timer=gpu_microseconds):
    """`broken` is what `compile_all` returned. Rankings that are in `path` already stay, unless measured again."""
    rankings = json.loads(path.read_text()) if path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    for family in families:
        for size in sizes:
            for case, variants in FAMILIES[family](on, size):
                failed = {job[3]: reason for job, reason in broken.items() if job[:3] == (family, size.name, case)}
                usable = {name: run for at, (name, run) in enumerate(variants.items()) if not at or name not in failed}
                title = f"{family}, {size.name}, {case}"
                rankings[title] = rank(usable, on.dtype, timer)
                rankings[title]["failed"] |= failed
                print(describe(title, rankings[title]), flush=True)
                path.write_text(json.dumps(rankings, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--models", nargs="+", default=["base", "large"], choices=["base", "large", "1b", "2b"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    if unknown := [family for family in options.families if family not in FAMILIES]:
        parser.error(f"families must be among {', '.join(FAMILIES)}, not {', '.join(unknown)}")
    dtype, sizes = getattr(torch, options.dtype), [size_of(name) for name in options.models]
    if options.dry_run:
        broken = compile_all(H100, dtype, options.families, sizes, slice(1, 2))
        raise SystemExit("\n".join(f"{', '.join(job)}: {reason}" for job, reason in broken.items()) or 0)

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if isinstance(gpu := backend.probe(device), str):
        parser.error(f"there is no GPU to tune, since {gpu}. Try --dry-run")
    name = re.sub(r"\W+", "-", f"{torch.cuda.get_device_name(device)} {options.dtype}".lower())
    broken = compile_all(gpu, dtype, options.families, sizes)
    sweep(Setting(gpu, device, dtype), options.families, sizes, records.RESULTS / "tuning" / f"{name}.json", broken)


if __name__ == "__main__":
    main()
