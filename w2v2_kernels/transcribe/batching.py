"""From clips to packed, normalised batches on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..ops.backend import to_float64
from ..packing import Audio

Item = TypeVar("Item")

_VARIANCE_FLOOR = 1e-7
"""As in `Wav2Vec2FeatureExtractor`."""


def batches(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to at most `limit`, or one larger item alone.

    Packed clips have no padding, so nothing is gained by sorting them.
    """
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


def pack(clips: Sequence[Tensor], device: torch.device) -> Audio:
    """Float32 clips end to end on `device`. If all are on the host, they go there in one copy."""
    lengths = [len(clip) for clip in clips]
    if all(clip.is_cpu for clip in clips):
        staged = torch.empty(sum(lengths), dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")
        samples = torch.cat(list(clips), out=staged).to(device, non_blocking=device.type == "cuda")
    else:
        samples = torch.cat([clip.to(device) for clip in clips])
    return Audio.from_packed(samples, lengths)


def normalize_(audio: Audio) -> None:
    """Bring each clip of `audio`, which has no gaps, to zero mean and unit variance.

    The sums are in float64, since in float32 one over millions of samples loses the quiet signal on a DC offset.
    """
    if not len(audio.samples):
        return
    values = to_float64(audio.samples)
    lengths = audio.table[:, 1].contiguous().to(values.device)
    clip = torch.repeat_interleave(lengths.int(), output_size=len(audio.samples))

    def mean(values: Tensor) -> Tensor:
        # Checking the lengths would wait for the GPU.
        return torch.segment_reduce(values, "mean", lengths=lengths, unsafe=True)

    values = values - mean(values).index_select(0, clip)
    scale = (mean(values.square()) + _VARIANCE_FLOOR).rsqrt()
    audio.samples.copy_(values.mul_(scale.index_select(0, clip)).float())
