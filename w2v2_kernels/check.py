"""`w2v2-kernels check`: are we right, and faster, with this checkpoint on this machine?"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .integrations import apply, explain
from .parity import Parity, compare, twin
from .transcribe import checkpoints
from .transcribe.sources import read_file

SAMPLE = Path(__file__).with_name("sample.flac")
RATE = 16_000

# The batch's shortest and longest clip in seconds and its number of clips, then the timed rounds.
_GPU_WORK = (1.5, 24.0, 32), 15
_CPU_WORK = (0.75, 5.0, 4), 3
_SINGLE_SECONDS = 5


def check(name: checkpoints.Name, device: str | None = None, dtype: str | None = None) -> bool:
    """Print each part's back end, parity and the speed-up, and return whether parity holds."""
    where = checkpoints.placement(device, dtype)
    config = checkpoints.load_config(name)
    head = "ForCTC" if any(one.endswith("ForCTC") for one in config.architectures or ()) else "Model"
    stock = checkpoints.load_model(head, name, config, *where)
    ours = apply(twin(stock), cuda_graphs=stock.device.type == "cuda")
    on_gpu = stock.device.type == "cuda"
    hardware = torch.cuda.get_device_name(stock.device) if on_gpu else stock.device
    precision = str(stock.dtype).removeprefix("torch.")
    print(f"{name} as {type(stock).__name__}, {precision}, on {hardware}\n\n{explain(ours)}\n")

    spread, rounds = _GPU_WORK if on_gpu else _CPU_WORK
    single, *clips = (clip.to(*where) for clip in speech([_SINGLE_SECONDS, *np.geomspace(*spread)]))
    rows = pad_sequence(clips, batch_first=True)
    mask = pad_sequence([torch.ones_like(clip, dtype=torch.long) for clip in clips], batch_first=True)
    with torch.inference_mode():
        parity = _parity(ours(rows, mask)[0], stock, clips)
        print(f"Parity {'holds' if parity.holds else 'FAILS'}. Relative error against float64 on each clip alone:")
        print(f"  ours {parity.ours:.2e}, stock {parity.stock:.2e}, limit {parity.limit:.2e}\n")

        print(f"Speed against stock, median of {rounds}:", flush=True)
        mixed = f"{len(clips)} clips of {spread[0]:g} to {spread[1]:g} s, {1 - mask.float().mean():.0%} padding"
        for title, inputs in ((mixed, (rows, mask)), (f"one clip of {_SINGLE_SECONDS} s", (single[None],))):
            before, after = _medians([partial(model, *inputs) for model in (stock, ours)], rounds, stock.device)
            print(f"  {title:{len(mixed)}}  {before / after:5.2f}x  ({1e3 * before:.1f} ms to {1e3 * after:.1f} ms)")
    return parity.holds


def speech(seconds: list[float]) -> list[Tensor]:
    """Normalised clips that loop the sample, each from another point. Noise would leave attention nearly flat."""
    sample = read_file(SAMPLE, RATE)
    starts = range(0, len(sample), len(sample) // len(seconds))
    spans = (start + torch.arange(int(length * RATE)) for start, length in zip(starts, seconds, strict=False))
    clips = (sample[span % len(sample)] for span in spans)
    return [(clip - clip.mean()) / clip.std() for clip in clips]


def _parity(rows: Tensor, stock: Any, clips: list[Tensor]) -> Parity:
    def alone(model: Any) -> list[Tensor]:
        return [model(clip[None].to(model.dtype))[0][0] for clip in clips]

    exact = alone(copy.deepcopy(stock).double())
    return compare([row[: len(clip)] for row, clip in zip(rows, exact, strict=True)], alone(stock), exact, stock.dtype)


def _medians(calls: list[Callable[[], Any]], rounds: int, device: torch.device) -> list[float]:
    """Seconds per call. The calls take turns, so that a change in the machine's load reaches all of them."""

    def timed(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    _warm_up, *times = [[timed(call) for call in calls] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
