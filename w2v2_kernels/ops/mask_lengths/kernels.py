"""Per row of a `[clips, width]` mask: how many entries are set, and the position after the last of them.

An int64 mask is four times the size of the audio, so it is read once. `SPLITS` programs share a row, and the host adds
up their results after the copy that it needs anyway.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..launch import Kernel

SPLITS = 32


def counts_and_ends(gpu: Gpu, mask: Tensor) -> tuple[list[int], list[int]]:
    partial = scan(gpu, mask).cpu().numpy()
    return partial[..., 0].sum(1).tolist(), partial[..., 1].max(1).tolist()


def scan(gpu: Gpu, mask: Tensor) -> Tensor:
    clips, width = mask.shape
    out = mask.new_empty(clips, SPLITS, 2, dtype=torch.int32)
    _scan_mask(gpu, (clips, SPLITS), mask=mask, out=out, width=width, BLOCK=2048, num_warps=4, num_stages=1)
    return out


@Kernel
def _scan_mask(mask: tl.tensor, out: tl.tensor, width: tl.int32, BLOCK: tl.constexpr) -> None:
    clip, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    mask += clip.to(tl.int64) * width
    count = tl.zeros((BLOCK,), tl.int32)
    end = tl.zeros((BLOCK,), tl.int32)
    for first in range(split * BLOCK, width, splits * BLOCK):
        position = first + tl.arange(0, BLOCK)
        on = tl.load(mask + position, position < width, other=0) != 0
        count += on.to(tl.int32)
        end = tl.where(on, position + 1, end)
    out += (clip * splits + split) * 2
    tl.store(out, tl.sum(count))
    tl.store(out + 1, tl.max(end))
