"""Variable-length, non-causal attention over packed clips."""

import torch
from torch import Tensor

from ...packing import Layout, is_traced
from .. import backend
from ..dropout import Dropout, dropout_fields
from . import plain
from .bias import RelativeBias

MAX_HEAD_SIZE = 128
"""Larger heads take the plain form."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float | None = None,
    *,
    dropout: Dropout | None = None,
    bias: RelativeBias | None = None,
) -> Tensor:
    """`softmax(scale * query key') value` within each clip. All four tensors are `[frames, heads, head_size]`.

    The operands may be slices of one fused product. `scale` is by default `head_size ** -0.5`. `dropout` acts on the
    softmax: its row is `frame * heads + head`, and its column is the key's index within the clip. `bias` is added
    to the scaled scores.
    """
    if query.dim() != 3 or not (query.shape == key.shape == value.shape and query.dtype == key.dtype == value.dtype):
        found = ", ".join(f"{tuple(operand.shape)} {operand.dtype}" for operand in (query, key, value))
        raise ValueError(f"query, key and value must be [frames, heads, head_size] and alike, not {found}")
    layout.check(query)
    scale = query.shape[2] ** -0.5 if scale is None else scale
    if bias is not None:
        bias.check(*query.shape[:2])
        wide = torch.promote_types(query.dtype, torch.float32)
        bias = RelativeBias(backend.dense(bias.table, wide), backend.dense(bias.gate, wide))
    table, gate = bias or (None, None)
    if is_traced():
        flat = query, key, value, *layout.tables(), scale, *dropout_fields(dropout), table, gate
        return torch.ops.w2v2_kernels.attention(*flat, None)
    gpu = backend.choose(query, key, value, table, gate)
    # The kernel takes the row maximum before it scales, which is only right for a positive scale.
    if isinstance(gpu, str) or query.shape[2] > MAX_HEAD_SIZE or scale <= 0:
        if bias is not None:
            return plain.biased_attention(query, key, value, layout, scale, dropout, bias)
        return plain.attention(query, key, value, layout, scale, dropout)
    from . import kernels

    operands = kernels.readable(query, key, value)
    if not backend.needs_grad(query, key, value, table, gate):
        return kernels.attention(gpu, *operands, layout, scale, dropout, bias)
    from .gradients import Attention

    return Attention.apply(gpu, *operands, table, gate, layout, scale, dropout)
