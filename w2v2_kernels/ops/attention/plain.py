from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ...packing import Layout
from ..backend import needs_grad
from ..dropout import Dropout
from .bias import RelativeBias

SCORES = 2**19
"""With a bias, attention goes in pieces of about this many scores, which stay in a CPU's cache."""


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


def biased_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, dropout: Dropout | None, bias: RelativeBias
) -> Tensor:
    frames, heads, _ = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    rows = torch.arange(frames * heads, device=query.device).view(frames, heads)
    packed = query.to(wide), key.to(wide), value.to(wide), bias.gate.to(wide)[..., None], rows[..., None]
    table, outputs = bias.table.to(wide), []
    with torch.autocast(query.device.type, enabled=False):
        for keys, *clip in zip(layout.keys, *map(layout.split, packed), strict=True):
            q, k, v, gate, rows = (operand.transpose(0, 1) for operand in clip)
            outputs.append(_biased_clip(q, k[:, :keys], v[:, :keys], gate, rows, table, scale, dropout))
    return layout.join(outputs).to(query.dtype) if outputs else query


def _biased_clip(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, rows: Tensor, table: Tensor, scale: float, dropout: Dropout | None
) -> Tensor:
    """From operands with heads first to `[frames, heads, head_size]`. `rows` are the dropout's.

    With the keys in reverse, a score's offset depends on the sum of its row and its column. The table's values are then
    overlapping windows on one line, which a view can show.
    """
    length, keys, reach = q.shape[1], k.shape[1], table.shape[1] // 2
    columns = torch.arange(keys - 1, -1, -1, device=q.device)
    line = table[:, torch.arange(keys - 1, -length - 1, -1, device=q.device).clamp_(-reach, reach) + reach]
    queries = max(SCORES // max(keys, 1), 1)
    heads = max(queries // max(length, 1), 1)
    fused = dropout is None and keys and not needs_grad(gate, table)

    def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, rows: Tensor, line: Tensor) -> Tensor:
        pieces = []
        for index, (q_part, gate_part, rows_part) in enumerate(zip(*(x.split(queries, 1) for x in (q, gate, rows)))):
            windows = line[:, index * queries :][:, : q_part.shape[1] + keys].unfold(1, keys, 1)[:, :-1]
            if fused:
                mask = gate_part * windows
                pieces.append(
                    F.scaled_dot_product_attention(q_part[None], k[None], v[None], mask[None], scale=scale)[0]
                )
                continue
            weights = torch.addcmul(q_part * scale @ k.mT, gate_part, windows).softmax(-1)
            if dropout is None:
                pieces.append(weights @ v)
            else:
                pieces.append((weights * dropout.keeps(rows_part, columns)) @ v * dropout.gain)
        return torch.cat(pieces, 1).transpose(0, 1)

    groups = (operand.split(heads) for operand in (q, k.flip(1), v.flip(1), gate, rows, line))
    return torch.cat(list(map(attend, *groups)), 1)
