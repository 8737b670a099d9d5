from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...packing import Audio, Layout
from ..backend import needs_grad, to_float64
from ..layer_norm import Norm
from ..linear.plain import linear


class Slab(NamedTuple):
    """`rows` rows of the first layer's output, from the start of slot `first_slot`."""

    first_slot: int
    rows: int
    rows_per_slot: int
    gap: int


class ClipAffine(NamedTuple):
    """A scale and a shift, each `[clips, channels]`, for the convolution without its bias."""

    scale: Tensor
    shift: Tensor


def fold_group_norm(audio: Audio, weight: Tensor, stride: int, norm: Norm) -> ClipAffine:
    taps = weight.shape[1]
    means, covariances = [], []
    for clip, length in enumerate(audio.lengths):
        samples = F.pad(to_float64(audio.clip(clip).to(weight.dtype)), (0, max(0, taps - length)))
        patches = samples.unfold(0, taps, stride)
        means.append(patches.mean(0))
        centred = patches - means[-1]
        covariances.append(centred.T @ centred / len(patches))
    exact = to_float64(weight)
    variance = ((exact @ torch.stack(covariances)) * exact).sum(2)
    scale = to_float64(norm.weight) * torch.rsqrt(variance + norm.eps)
    shift = to_float64(norm.bias) - scale * (torch.stack(means) @ exact.T)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return ClipAffine(scale.to(dtype).to(weight.device), shift.to(dtype).to(weight.device))


def first_conv(
    audio: Audio,
    layout: Layout,
    slab: Slab,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    norm: ClipAffine | Norm,
    gelu: bool,
) -> Tensor:
    taps = weight.shape[1]
    pieces = []
    row, left = slab.first_slot * slab.rows_per_slot, slab.rows
    for clip, frames in enumerate(layout.lengths):
        owned = (frames + slab.gap) * slab.rows_per_slot
        if (rows := min(owned - row, left)) > 0:
            span = (rows - 1) * stride + taps
            samples = audio.clip(clip)[row * stride :][:span].to(weight.dtype)
            patches = F.pad(samples, (0, span - len(samples))).unfold(0, taps, stride)
            if isinstance(norm, ClipAffine):
                pieces.append(_scaled(patches, weight, norm.scale[clip], norm.shift[clip], gelu))
            else:
                out = F.layer_norm(
                    linear(patches, weight, bias, False), (len(weight),), norm.weight, norm.bias, norm.eps
                )
                pieces.append((F.gelu(out) if gelu else out).to(weight.dtype))
            left -= rows
        row = max(0, row - owned)
    if left:
        pieces.append(weight.new_zeros(left, len(weight)))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _scaled(patches: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, gelu: bool) -> Tensor:
    # The shift can cancel most of the product, so that is not rounded to half precision. Nor is the scale folded into
    # the weights: their taps cancel too, and rounding them again triples the model's error on mains hum.
    with torch.autocast(patches.device.type, enabled=False):
        out = linear(patches.to(scale.dtype), weight.to(scale.dtype), None, False)
        # In place where possible, since a CPU is bound by memory here.
        out = torch.addcmul(shift, out, scale, out=None if needs_grad(out, scale, shift) else out)
        return (torch.ops.aten.gelu_(out) if gelu else out).to(weight.dtype)
