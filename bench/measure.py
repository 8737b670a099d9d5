"""Timing ours beside its peers, in one run."""

import statistics
import time
from itertools import count

import pytest
import torch

from . import records

cpu = pytest.mark.skipif(torch.cuda.is_available(), reason='hide the GPU with CUDA_VISIBLE_DEVICES=""')
"""Marks a benchmark of the CPU. Records are filed under the GPU whenever one is visible."""


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class Race:
    """pytest-benchmark times ours, and each of its rounds is preceded by one round of every peer."""

    def __init__(self, benchmark):
        self.benchmark = benchmark

    def run(self, key, case, ours, peers, inputs, parity, *, rounds=15, calls=1, memory=(), extra=None):
        """Warm up, time, and record under `key` and `case`.

        Args:
            ours, peers: Functions of one of `inputs`, which are used in rotation.
            parity: A `Parity`, or for results that are exact, their error. It must hold.
            calls: Calls per round, without waiting in between, for work too short to time alone.
            memory: The peers whose peak memory is recorded beside ours.
            extra: A function of our time in seconds that gives more figures.
        """
        assert getattr(parity, "holds", parity == 0), parity
        sides = {"ours": ours, **peers}
        turns = {name: count() for name in sides}
        times = {name: [] for name in sides}

        def play(name):
            start = time.perf_counter()
            for _ in range(calls):
                sides[name](inputs[next(turns[name]) % len(inputs)])
            synchronize()
            times[name].append((time.perf_counter() - start) / calls)

        def play_peers():
            for name in peers:
                play(name)

        warmup = 2 if torch.cuda.is_available() else 1
        self.benchmark.pedantic(lambda: play("ours"), setup=play_peers, rounds=rounds, warmup_rounds=warmup)
        if self.benchmark.disabled:
            return
        median = {name: statistics.median(found[warmup:]) for name, found in times.items()}
        record = {
            "ms": {name: 1e3 * seconds for name, seconds in median.items()},
            "ratio": {name: median[name] / median["ours"] for name in peers},
            "parity": parity._asdict() if isinstance(parity, tuple) else {"ours": parity},
            "rounds": rounds,
            **(extra(median["ours"]) if extra else {}),
        }
        if memory:
            record["peak_mb"] = {name: peak_memory(sides[name], inputs[0]) / 1e6 for name in ("ours", *memory)}
        self.benchmark.extra_info.update(record)
        records.save(key, case, record)


def peak_memory(function, argument):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(argument)
    return torch.cuda.max_memory_allocated() - before


def product_rate(dtype):
    """FLOP per second of a large matrix product on random data."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=dtype)
    times = []
    for _ in range(12):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        a @ b
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return 2 * 8192**3 / statistics.median(times[2:])
