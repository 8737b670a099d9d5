from itertools import groupby

import torch.nn.functional as F
from torch import Tensor

from ...packing import Layout


def attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float) -> Tensor:
    outputs = []
    start = 0
    # A run of like clips is one batch.
    for (length, keys), run in groupby(zip(layout.lengths, layout.keys, strict=True)):
        clips = len(list(run))
        q, k, v = (
            operand[start : start + clips * length].unflatten(0, (clips, length)).transpose(1, 2)
            for operand in (query, key, value)
        )
        out = F.scaled_dot_product_attention(q, k[:, :, :keys], v[:, :, :keys], scale=scale) if keys else 0 * q
        outputs.append(out.transpose(1, 2).flatten(0, 1))
        start += clips * length
    return layout.join(outputs) if outputs else query
