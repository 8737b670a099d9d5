"""From windows to packed batches on the device, and the streams that keep a GPU from waiting for the host."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from ..packing import Audio
from .arrays import Samples

Item = TypeVar("Item")


def batches(items: Iterable[Item | None], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to at most `limit`, or one larger item alone.

    Packed clips have no padding, so nothing is gained by sorting them. A None among the items ends its batch. An empty
    batch follows then, and at the end, to say that no other is about to.
    """
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and (item is None or total + size(item) > limit):
            yield batch
            batch, total = [], 0
        if item is None:
            yield []
        else:
            batch.append(item)
            total += size(item)
    if batch:
        yield batch
    yield []


def pack(clips: Sequence[Samples], device: torch.device, *, aside: bool = False) -> Audio:
    """Float32 clips end to end on `device`. If all are on the host, they go there in one copy.

    Args:
        aside: The GPU is busy with an earlier batch, and the copy should not wait for it.
    """
    lengths = [len(clip) for clip in clips]
    if not all(isinstance(clip, np.ndarray) for clip in clips):
        tensors = (torch.from_numpy(clip.copy()) if isinstance(clip, np.ndarray) else clip for clip in clips)
        return Audio.from_packed(torch.cat([tensor.to(device) for tensor in tensors]), lengths)
    on_gpu = device.type == "cuda"
    # PyTorch does not hand pinned memory out again before the copies from it have ended.
    staged = torch.empty(sum(lengths), dtype=torch.float32, device="cpu", pin_memory=on_gpu)
    np.concatenate(clips, out=staged.numpy())
    if not (on_gpu and aside):
        return Audio.from_packed(staged.to(device, non_blocking=on_gpu), lengths)
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    with torch.cuda.stream(side):
        samples = staged.to(device, non_blocking=True)
    main.wait_stream(side)
    samples.record_stream(main)  # Or the next copy could be given this memory while the model still reads it.
    return Audio.from_packed(samples, lengths)


def mark(device: torch.device) -> torch.cuda.Event | None:
    """The end of the work that has been enqueued so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


@contextmanager
def after(event: torch.cuda.Event | None, device: torch.device) -> Iterator[None]:
    """Work in this context waits for `event`, and not for what has been enqueued since. It has ended on leaving."""
    if event is None:
        yield
        return
    side = _side_stream(device)
    side.wait_event(event)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        side.synchronize()  # The memory that it read belongs to the main stream, and is about to be freed.


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One serves both ways: a batch's upload is enqueued only when all but the batch before it have been decoded.

    Its priority lets the decoder's small kernels run between the model's.
    """
    return torch.cuda.Stream(device, priority=-1)
