"""From a padding mask to the clips' lengths: the one point at which a forward pass waits for the GPU."""

import torch
from torch import Tensor

from ...packing import is_traced
from .. import backend
from . import plain


def mask_lengths(mask: Tensor) -> list[int]:
    """How many leading entries of each row of `mask`, `[clips, width]`, are not zero. The rest must all be zero.

    A compiler gets them as a tensor.
    """
    if mask.dim() != 2:
        raise ValueError(f"the mask must have shape [clips, samples], not {tuple(mask.shape)}")
    if is_traced():
        return torch.ops.w2v2_kernels.mask_lengths(mask)
    gpu = backend.probe(mask.device)
    if isinstance(gpu, str) or mask.numel() == 0:
        counts, ends = plain.counts_and_ends(mask).tolist()
    else:
        from . import kernels

        counts, ends = kernels.counts_and_ends(gpu, mask.contiguous())
    for row, (count, end) in enumerate(zip(counts, ends, strict=True)):
        if count != end:
            cause = "holes" if mask[row, 0] else "left padding"
            raise ValueError(f"row {row} of the mask has {cause}: each clip must start its row, with padding after it")
    return counts
