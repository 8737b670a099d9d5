"""WavLM's relative bias, as a table by head and by distance from the query to the key: `[heads, 2 * reach + 1]`."""

from typing import Any

import torch
from torch import Tensor

from .. import ops

_buckets: dict[tuple, Tensor] = {}


def own_table(attention: Any) -> Tensor | None:
    """Only the first layer has one. Every distance past `max_distance` is in the last bucket."""
    if (embedding := attention._modules.get("rel_attn_embed")) is None:
        return None
    weight, reach = embedding.weight, attention.max_distance
    key = type(attention), attention.num_buckets, reach, weight.device
    if key not in _buckets:
        with torch.inference_mode(False):
            distances = torch.arange(-reach, reach + 1, device="cpu")
            _buckets[key] = attention._relative_positions_bucket(distances).to(weight.device)
    # Unlike indexing, an embedding has a deterministic gradient.
    return torch.nn.functional.embedding(_buckets[key], weight).T.contiguous()


def gated(attention: Any, x: Tensor, table: Tensor) -> ops.RelativeBias:
    """The bias of one layer, whose attention takes packed `x`."""
    if (linear := attention._modules.get("gru_rel_pos_linear")) is None:
        return ops.RelativeBias(table, x.new_ones(len(x), len(table)))
    return ops.RelativeBias(table, ops.relative_gate(x, linear.weight, linear.bias, attention.gru_rel_pos_const))


def spread(table: Tensor, width: int) -> Tensor:
    """`[heads, width, width]`, as stock layers take it."""
    reach, frame = table.shape[1] // 2, torch.arange(width, device=table.device)
    return table[:, (frame - frame[:, None]).clamp(-reach, reach) + reach]


def gathered(bias: Tensor) -> Tensor:
    """The inverse of `spread`."""
    return torch.cat([bias[:, 1:, 0].flip(1), bias[:, 0]], 1)
