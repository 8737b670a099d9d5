"""Multi-head self-attention."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops.backend import needs_grad
from ..packing import Layout, is_traced
from . import relative_bias
from .fusing import is_linear, project, weight_and_bias
from .unpadded import is_exporting


def self_attention(
    module: Any, x: Tensor, layout: Layout, dropout: ops.Dropout | None = None, table: Tensor | None = None
) -> Tensor:
    """Projections, attention and output projection for packed `x`.

    `module` has the attributes of `Attention`, or is WavLM's, and `table` is then that of its relative bias.
    """
    query, key, value = _project_heads(module, x)
    bias = None if table is None else relative_bias.gated(module, x, table)
    scale = module.__dict__.get("scaling")
    attended = ops.attention(query, key, value, layout, scale, dropout=dropout, bias=bias).flatten(1)
    out = module._modules.get("attention", module)._modules["out_proj"]
    return ops.linear(attended, *weight_and_bias(out)) if reads_weights(module) else project(out, attended)


def reads_weights(module: Any) -> bool:
    """WavLM's attention never calls its linear layers, so a wrapper around one has no effect."""
    return "num_buckets" in module.__dict__


def _project_heads(module: Any, x: Tensor) -> list[Tensor]:
    projected: Sequence[Tensor]
    children = module._modules
    if (joined := children.get("attention")) is not None:
        projected = ops.linear(x, joined.in_proj_weight, joined.in_proj_bias).chunk(3, 1)
    else:
        linears = children["q_proj"], children["k_proj"], children["v_proj"]
        if reads_weights(module) or all(map(is_linear, linears)):
            projected = ops.qkv_linear(x, *zip(*map(weight_and_bias, linears), strict=True))
        else:
            projected = [project(linear, x) for linear in linears]
    return [torch.unflatten(part, 1, (-1, module.head_dim)) for part in projected]


def attend_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Layout | Tensor | None, scale: float, dropout: float, weights: bool
) -> tuple[Tensor, Tensor | None]:
    """Attention over `[clips, frames, heads, head_size]`, and its weights if asked.

    `mask` is a layout from `key_layout`, for which the kernel runs, or anything that SDPA takes. As in the reference,
    padded frames are still queries.
    """
    if isinstance(mask, Layout):
        if not weights:
            packed = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
            out = ops.attention(*packed, mask, scale, dropout=ops.Draws(query.device)(dropout))
            return out.unflatten(0, query.shape[:2]), None
        mask = mask.key_mask[:, None, None] if mask.keys != mask.lengths else None
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not weights:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale).transpose(1, 2), None
    scores = query @ key.mT * scale
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, torch.finfo(scores.dtype).min)
    probabilities = F.dropout(scores.softmax(-1), dropout)
    return (probabilities @ value).transpose(1, 2), probabilities


def key_layout(clips: int, width: int, mask: Tensor | None, device: torch.device) -> Any:
    """The layout of whole rows in which only the frames that `mask`, `[clips, width]`, marks are keys.

    An exporter gets the mask back, since a layout would fix the example's lengths in its graph.
    """
    if is_exporting():
        return mask
    if mask is not None and mask.shape != (clips, width):
        raise ValueError(f"the mask must have shape {(clips, width)}, not {tuple(mask.shape)}")
    return Layout.of_rectangle(clips, width, device, keys=None if mask is None else ops.mask_lengths(mask))


def _as_layout(mask: Layout | Tensor | None, rows: Tensor) -> Layout | Tensor:
    """A layout, if all that `mask` does is hide the right padding of each row."""
    if isinstance(mask, Layout):
        return mask
    clips, width = rows.shape[:2]
    if mask is not None and mask.dim() == 4:
        if is_traced():
            return mask
        seen = mask == 0 if mask.is_floating_point() else mask
        first = seen[:, 0, 0].expand(clips, width)
        padding = torch.arange(width, device=mask.device) < first.sum(1, keepdim=True)
        agrees = seen == padding[:, None, None]
        if mask.is_floating_point():
            agrees &= seen | (mask <= torch.finfo(mask.dtype).min)
        if needs_grad(mask) or not (agrees.all() & padding[:, 0].all()):
            return mask
        mask = padding
    return key_layout(clips, width, mask, rows.device)


class Attention(nn.Module):
    """Replaces `Wav2Vec2Attention`, and takes its arguments, of which `is_decoder` and `config` change nothing."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        is_decoder: bool = False,
        bias: bool = True,
        is_causal: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        if embed_dim % num_heads:
            raise ValueError(f"{num_heads} heads do not divide {embed_dim} channels")
        if is_causal:
            raise ValueError("Wav2Vec2's attention is not causal: pass a causal attention_mask instead")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.head_dim = embed_dim // num_heads
        self.scaling = self.head_dim**-0.5
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (nn.Linear(embed_dim, embed_dim, bias) for _ in range(4))

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        attention_mask: Layout | Tensor | None = None,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`[clips, frames, channels]` to the same, and the attention weights if asked.

        `attention_mask` is `[clips, frames]`, or the reference's boolean or additive `[clips, 1, frames, frames]`.
        Reading it waits for the GPU. To do that once for a stack of layers, pass what `key_layout` returns.
        """
        if hidden_states.dim() != 3:
            raise ValueError(f"hidden_states must be [clips, frames, channels], not {tuple(hidden_states.shape)}")
        mask = attention_mask
        packs = key_value_states is None and not is_exporting()
        if packs and not output_attentions:
            mask = _as_layout(mask, hidden_states)
        elif isinstance(mask, Tensor) and mask.dim() == 2:
            mask = mask[:, None, None] != 0
        linears = self.q_proj, self.k_proj, self.v_proj
        if packs and all(map(is_linear, linears)):
            packed = _project_heads(self, hidden_states.flatten(0, 1))
            query, key, value = (part.unflatten(0, hidden_states.shape[:2]) for part in packed)
        else:
            source = hidden_states if key_value_states is None else key_value_states
            inputs = zip(linears, (hidden_states, source, source), strict=True)
            query, key, value = (linear(x).unflatten(2, (-1, self.head_dim)) for linear, x in inputs)
        dropout = self.dropout if self.training else 0.0
        out, weights = attend_rows(query, key, value, mask, self.scaling, dropout, bool(output_attentions))
        out = out.flatten(2)
        if packs and is_linear(self.out_proj):
            return project(self.out_proj, out.flatten(0, 1)).unflatten(0, out.shape[:2]), weights
        return self.out_proj(out), weights
