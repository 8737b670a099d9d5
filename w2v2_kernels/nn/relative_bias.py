"""WavLM's relative bias, as a table by head and by distance from the query to the key: `[heads, 2 * reach + 1]`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops

_buckets: dict[tuple, Tensor] = {}


def own_table(attention: Any) -> Tensor | None:
    """Only the first layer has one. Every distance past `max_distance` is in the last bucket."""
    if (embedding := attention._modules.get("rel_attn_embed")) is None:
        return None
    weight, reach = embedding.weight, attention.max_distance
    key = type(attention), attention.num_buckets, reach, weight.device
    if (buckets := _buckets.get(key)) is None:
        with torch.inference_mode(False):
            distances = torch.arange(-reach, reach + 1, device="cpu")
            buckets = attention._relative_positions_bucket(distances).to(weight.device)
        if type(buckets) is Tensor:  # Not a fake one.
            _buckets[key] = buckets
    # Unlike indexing, an embedding has a deterministic gradient.
    return F.embedding(buckets, weight.to(torch.promote_types(weight.dtype, torch.float32))).T.contiguous()


def gated(attention: Any, x: Tensor, table: Tensor) -> ops.RelativeBias:
    """The bias of one layer, whose attention takes packed `x`."""
    if (linear := attention._modules.get("gru_rel_pos_linear")) is None:
        return ops.RelativeBias(table, x.new_ones(len(x), len(table)))
    return ops.RelativeBias(table, ops.relative_gate(x, linear.weight, linear.bias, attention.gru_rel_pos_const))


def spread(table: Tensor, rows: Tensor) -> Tensor:
    """`[heads, width, width]`, as a stock layer takes it with `rows`."""
    reach, frame = table.shape[1] // 2, torch.arange(rows.shape[1], device=table.device)
    return table.to(rows.dtype)[:, (frame - frame[:, None]).clamp(-reach, reach) + reach]


def gathered(bias: Tensor) -> Tensor:
    """The inverse of `spread`. The ends are repeated, so that a single frame has a reach too."""
    before, after = bias[:, 1:, 0].flip(1), bias[:, 0]
    return torch.cat([bias[:, -1:, 0], before, after, after[:, -1:]], 1)
