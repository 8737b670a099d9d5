"""The ops as `torch.ops.w2v2_kernels` has them: flat arguments, and what each returns.

A layout is its `tables`, a dropout its three fields, and audio its samples and table.
"""

from typing import Any

import torch
from torch import Tensor

from ..packing import NAMESPACE, Audio, Layout
from .activation import activate
from .attention import RelativeBias, attention
from .backend import product_dtype
from .ctc_loss import ctc_loss
from .dropout import Dropout
from .first_conv import ClipAffine, Slab, first_conv, fold_group_norm
from .gate import relative_gate
from .layer_norm import Norm, add_layer_norm, layer_norm, result_dtypes
from .library import operator
from .linear import linear
from .mask_lengths import mask_lengths
from .positional_conv import positional_conv
from .strided_conv import strided_conv


def _dropout(rate: float, seed: Tensor | None, site: int) -> Dropout | None:
    return None if seed is None else Dropout(rate, seed, site)


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@operator(_like)
def _activate(x: Tensor, gelu: bool, rate: float, seed: Tensor | None, site: int) -> Tensor:
    return activate(x, gelu=gelu, dropout=_dropout(rate, seed, site))


@operator(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0], dtype=product_dtype(weight)))
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    return linear(x, weight, bias, gelu=gelu)


def _sum_and_norm(x: Tensor, residual: Tensor | None, dtype: torch.dtype | None, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape, dtype=one) for one in result_dtypes(x, residual, dtype))


@operator(lambda *arguments: _sum_and_norm(*arguments)[1])
def _layer_norm(
    x: Tensor, residual: Tensor | None, dtype: torch.dtype | None, weight: Tensor, bias: Tensor, eps: float,
    rate: float, seed: Tensor | None, site: int, gelu: bool,
) -> Tensor:  # fmt: skip
    norm, dropout = Norm(weight, bias, eps), _dropout(rate, seed, site)
    return layer_norm(x, norm, residual, dropout=dropout, gelu=gelu, dtype=dtype)


@operator(_sum_and_norm)
def _add_layer_norm(
    x: Tensor, residual: Tensor, dtype: torch.dtype | None, weight: Tensor, bias: Tensor, eps: float,
    rate: float, seed: Tensor | None, site: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    norm, dropout = Norm(weight, bias, eps), _dropout(rate, seed, site)
    return add_layer_norm(x, norm, residual, dropout=dropout, dtype=dtype)


@operator(_like)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, offsets: Tensor, exact: bool, scale: float,
    rate: float, seed: Tensor | None, site: int, table: Tensor | None, gate: Tensor | None,
) -> Tensor:  # fmt: skip
    layout, dropout = Layout.of_tables(tiles, offsets, exact, len(query)), _dropout(rate, seed, site)
    bias = None if table is None or gate is None else RelativeBias(table, gate)
    out = attention(query, key, value, layout, scale, dropout=dropout, bias=bias)
    return layout.zero_spare(out.to(query.dtype))


@operator(lambda x, weight, bias, constant: x.new_empty(x.shape[0], constant.numel(), dtype=_wide(x.dtype)))
def _relative_gate(x: Tensor, weight: Tensor, bias: Tensor, constant: Tensor) -> Tensor:
    return relative_gate(x, weight, bias, constant)


def _positions(x: Tensor, weight: Tensor, residual: bool, *_: Any) -> Tensor:
    dtype = product_dtype(weight)
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, dtype) if residual else dtype)


@operator(_positions)
def _positional_conv(
    x: Tensor, weight: Tensor, residual: bool, bias: Tensor | None, magnitude: Tensor | None, gelu: bool,
    tiles: Tensor, offsets: Tensor, exact: bool,
) -> Tensor:  # fmt: skip
    layout = Layout.of_tables(tiles, offsets, exact, len(x))
    out = positional_conv(x, layout, weight, bias, magnitude=magnitude, gelu=gelu, residual=residual)
    return layout.zero_spare(out)


def _strided(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, gelu: bool) -> Tensor:
    return x.new_empty((x.shape[0] - weight.shape[1]) // stride + 1, weight.shape[0], dtype=product_dtype(weight))


@operator(_strided)
def _strided_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, gelu: bool) -> Tensor:
    return strided_conv(x, weight, bias, stride, gelu=gelu)


def _affine(samples: Tensor, spans: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(weight.new_empty(spans.shape[0], weight.shape[0], dtype=_wide(weight.dtype)) for _ in "ab")


@operator(_affine, reads_lengths=True)
def _fold_group_norm(
    samples: Tensor, spans: Tensor, weight: Tensor, stride: int, gain: Tensor, offset: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return fold_group_norm(Audio.of_table(samples, spans), weight, stride, Norm(gain, offset, eps))


def _slab(samples: Tensor, weight: Tensor, slab: list[int], *_: Any) -> Tensor:
    return weight.new_empty(slab[1], weight.shape[0], dtype=product_dtype(weight))


@operator(_slab, reads_lengths=True)
def _first_conv(
    samples: Tensor, weight: Tensor, slab: list[int], bias: Tensor | None, stride: int, scale: Tensor, shift: Tensor,
    eps: float | None, gelu: bool, spans: Tensor, tiles: Tensor, offsets: Tensor, exact: bool, frames: int,
) -> Tensor:  # fmt: skip
    """Without `eps`, `scale` and `shift` are a folded group norm."""
    audio, layout = Audio.of_table(samples, spans), Layout.of_tables(tiles, offsets, exact, frames)
    norm = ClipAffine(scale, shift) if eps is None else Norm(scale, shift, eps)
    first_slot, rows, rows_per_slot, gap = slab
    zeroed = Slab(first_slot, rows, rows_per_slot, gap, zero_spare=True)
    return first_conv(audio, layout, zeroed, weight, bias, stride, norm, gelu=gelu)


def _losses(logits: Tensor, lengths: Tensor | None, reduction: str, *_: Any) -> Tensor:
    clips = (logits if lengths is None else lengths).shape[:1]
    return logits.new_empty(clips if reduction == "none" else (), dtype=_wide(logits.dtype))


@operator(_losses, reads_lengths=True)
def _ctc_loss(
    logits: Tensor, lengths: Tensor | None, reduction: str, labels: Tensor, label_lengths: Tensor | None,
    blank: int, zero_infinity: bool,
) -> Tensor:  # fmt: skip
    """Logits with two axes are packed."""
    frames: Any = lengths
    if logits.dim() == 2:
        frames = Layout(frames, logits.device)
        logits = logits[: frames.frames]
    return ctc_loss(logits, labels, frames, label_lengths, blank, reduction, zero_infinity)


@torch.library.custom_op(f"{NAMESPACE}::mask_lengths", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _mask_lengths(mask: Tensor) -> Tensor:
    return torch.tensor(mask_lengths(mask), dtype=torch.int64, device="cpu")


_mask_lengths.register_fake(lambda mask: torch.empty(mask.shape[:1], dtype=torch.int64, device="cpu"))
