from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...packing import Audio, Layout
from ..backend import dense, needs_grad, product_dtype, to_float64
from ..layer_norm import Norm
from ..linear.plain import linear
from ..strided_conv.plain import gelu_of_temporary


class Slab(NamedTuple):
    """`rows` rows of the first layer's output, from the start of slot `first_slot`.

    *Spare* rows reach past their clip, or belong to one with no frames. With `zero_spare`, or when the layer takes
    gradients, they hold zeros: an overflow there would reach the next layer's weight gradient as 0 x inf.
    """

    first_slot: int
    rows: int
    rows_per_slot: int
    gap: int
    zero_spare: bool = False


class ClipAffine(NamedTuple):
    """A scale and a shift, each `[clips, channels]`, for the convolution without its bias."""

    scale: Tensor
    shift: Tensor


def filters(weight: Tensor) -> Tensor:
    """`[channels, 1, taps]` as the product sees it: `[channels, taps]`, in autocast's dtype where that is on."""
    return dense(weight[:, 0], product_dtype(weight))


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
            left -= rows
            whole = (audio.lengths[clip] - taps) // stride + 1 if frames else 0
            real = max(0, min(rows, whole - row)) if slab.zero_spare else rows
            if real:
                span = (real - 1) * stride + taps
                samples = audio.clip(clip)[row * stride :][:span].to(weight.dtype)
                patches = F.pad(samples, (0, span - len(samples))).unfold(0, taps, stride)
                if isinstance(norm, ClipAffine):
                    pieces.append(_scaled(patches, weight, norm.scale[clip], norm.shift[clip], gelu))
                else:
                    pieces.append(_normed(patches, weight, bias, norm, gelu))
            if rows > real:
                pieces.append(weight.new_zeros(rows - real, len(weight)))
        row = max(0, row - owned)
    if left:
        pieces.append(weight.new_zeros(left, len(weight)))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _normed(patches: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm, gelu: bool) -> Tensor:
    out = F.layer_norm(linear(patches, weight, bias, False), (len(weight),), norm.weight, norm.bias, norm.eps)
    return (F.gelu(out) if gelu else out).to(weight.dtype)


def _scaled(patches: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, gelu: bool) -> Tensor:
    # The shift can cancel most of the product, so that is not rounded to half precision. Nor is the scale folded into
    # the weights: their taps cancel too, and rounding them again triples the model's error on mains hum.
    with torch.autocast(patches.device.type, enabled=False):
        out = linear(patches.to(scale.dtype), weight.to(scale.dtype), None, False)
        # In place where possible, since a CPU is bound by memory here.
        out = torch.addcmul(shift, out, scale, out=None if needs_grad(out, scale, shift) else out)
        return (gelu_of_temporary(out) if gelu else out).to(weight.dtype)
