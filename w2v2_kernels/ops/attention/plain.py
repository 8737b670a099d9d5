from itertools import count, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ...packing import Layout
from ..dropout import Dropout
from .bias import RelativeBias
from .products import product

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
    """The bias is float32 or float64, and so is the work."""
    (frames, heads, _), (table, gate) = query.shape, bias
    rows = torch.arange(frames * heads, device=query.device).view(frames, heads, 1)
    packed = query.to(gate.dtype) * scale, key.to(gate.dtype), value.to(gate.dtype), gate[..., None], rows
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for length, keys, *clip in zip(layout.lengths, layout.keys, *map(layout.split, packed), strict=True):
            q, k, v, gate, rows = (operand.transpose(0, 1) for operand in clip)
            offsets = keys - 1 - torch.arange(max(length + keys - 1, 0), device=query.device)
            line = table.index_select(1, offsets.clamp_(-bias.reach, bias.reach) + bias.reach)
            operands = q, k[:, :keys].flip(1), v[:, :keys].flip(1), line, gate.contiguous(), rows
            together = max(SCORES // max(length * keys, 1), 1)
            groups = zip(*(operand.split(together) for operand in operands), strict=True)
            outputs.append(_joined([_some_heads(*group, dropout=dropout) for group in groups]))
    return layout.join(outputs).to(query.dtype) if outputs else query


def _some_heads(
    q: Tensor, k: Tensor, v: Tensor, line: Tensor, gate: Tensor, rows: Tensor, *, dropout: Dropout | None
) -> Tensor:
    """From one clip's operands with heads first to `[frames, heads, head_size]`. `rows` are the dropout's.

    The keys are in reverse, so a score's offset falls with the sum of its row and its column. Each query's entries of
    the table are then a window on one `line`, and a view shows them all.
    """
    keys, pieces = k.shape[1], []
    queries = max(SCORES // max(keys, 1), 1)
    parts = (operand.split(queries, 1) for operand in (q, gate, rows))
    for first, q_part, gate_part, rows_part in zip(count(0, queries), *parts):
        entries = line[:, first : first + queries + keys - 1].unfold(1, keys, 1)
        weights = torch.addcmul(product(q_part, k.mT), gate_part, entries).softmax(-1)
        if dropout is not None:
            weights = weights * dropout.keeps(rows_part, torch.arange(keys - 1, -1, -1, device=q.device))
        pieces.append(product(weights, v))
    out = _joined(pieces).transpose(0, 1)
    return out if dropout is None else out * dropout.gain


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
