from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ...packing import Layout
from ..dropout import Dropout


def attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, dropout: Dropout | None
) -> Tensor:
    # A run of like clips is one batch. Splitting, unlike slicing, makes one gradient of each operand for all runs.
    runs = [(len(list(run)), *shape) for shape, run in groupby(zip(layout.lengths, layout.keys, strict=True))]
    sizes = [clips * length for clips, length, _ in runs]
    parts = [operand[: sum(sizes)].split(sizes) for operand in (query, key, value)]
    outputs = []
    start = 0
    for (clips, length, keys), *operands in zip(runs, *parts, strict=True):
        q, k, v = (operand.unflatten(0, (clips, length)).transpose(1, 2) for operand in operands)
        k, v = k[:, :, :keys], v[:, :, :keys]
        if dropout is None and keys:
            out = F.scaled_dot_product_attention(q, k, v, scale=scale)
        else:
            out = _spelled_out(q, k, v, scale, dropout, start)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
        start += clips * length
    return layout.join(outputs) if outputs else query


def _spelled_out(q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: Dropout | None, start: int) -> Tensor:
    """Attention over `[clips, heads, frames, head_size]`, whose first frame is the packed row `start`."""
    clips, heads, length, _ = q.shape
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        weights = (q.to(wide) @ k.to(wide).mT).mul_(scale).softmax(-1)
        if dropout is None:
            return (weights @ v.to(wide)).to(dtype)
        rows = torch.arange(start * heads, (start + clips * length) * heads, device=q.device)
        rows = rows.view(clips, length, heads, 1).transpose(1, 2).contiguous()
        kept = dropout.keeps(rows, torch.arange(k.shape[2], device=q.device))
        return ((weights * kept) @ v.to(wide) * dropout.gain).to(dtype)
