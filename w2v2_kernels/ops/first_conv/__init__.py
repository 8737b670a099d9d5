"""The feature encoder's first layer: convolution of the waveform, group or layer norm, and GELU, in one write.

Its output is the largest tensor in the model, so it is made a slab at a time, on a grid of *slots*. A slot is as many
rows of this layer as there are per frame of the whole encoder. Each clip gets a slot per frame and then a gap of spare
slots, so that the later layers can treat the batch as one sequence and still no frame depends on the next clip.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ...packing import Audio, Layout, is_traced
from .. import backend
from ..layer_norm import Norm
from . import plain
from .plain import ClipAffine, Slab

MAX_TAPS = 31
"""The kernels keep a patch, and the patches' covariance, in one tile. Longer patches take the plain form."""


def fold_group_norm(audio: Audio, weight: Tensor, stride: int, norm: Norm) -> ClipAffine:
    """The scale and shift by which a group norm with one channel per group acts on each clip's convolution.

    The convolution is linear, so channel c has mean `w_c . m` and variance `w_c' S w_c`, where m and S are the mean and
    covariance of the clip's patches. They come from one pass over the waveform, in float64: on mains hum the quadratic
    form cancels to nothing in float32. The convolution's bias drops out.
    """
    if is_traced():
        flat = audio.samples, audio.table, weight, stride, norm.weight, norm.bias, norm.eps
        return ClipAffine(*torch.ops.w2v2_kernels.fold_group_norm(*flat, backend.autocast_dtype(weight)))
    gpu = _choose(audio, weight, stride, norm_weight=norm.weight, norm_bias=norm.bias)
    if isinstance(gpu, str):
        return plain.fold_group_norm(audio, plain.filters(weight), stride, norm)
    if backend.needs_grad(audio.samples, weight, norm.weight, norm.bias):
        from .gradients import Fold

        return ClipAffine(*Fold.apply(gpu, audio, stride, norm.eps, audio.samples, weight, norm.weight, norm.bias))
    from . import kernels

    return kernels.fold_group_norm(gpu, audio, plain.filters(weight), stride, norm)[0]


def first_conv(
    audio: Audio,
    layout: Layout,
    slab: Slab,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    norm: ClipAffine | Norm,
    *,
    gelu: bool = True,
) -> Tensor:
    """`[slab.rows, channels]` of the layer's output. Spare rows mean nothing, and pass no gradient on.

    `layout` has the clips' frames at the end of the feature encoder, and `weight` is `[channels, 1, taps]`. `norm` is
    a layer norm's parameters, or what `fold_group_norm` returned.
    """
    if is_traced():
        affine = (norm.scale, norm.shift, None) if isinstance(norm, ClipAffine) else (norm.weight, norm.bias, norm.eps)
        flat = audio.samples, weight, list(slab[:4]), bias, stride, *affine, gelu, audio.table, *layout.tables()
        return torch.ops.w2v2_kernels.first_conv(*flat, layout.frames, backend.autocast_dtype(weight))
    return prepare_first_conv(audio, layout, weight, bias, stride, norm, gelu=gelu)(slab)


def prepare_first_conv(
    audio: Audio,
    layout: Layout,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    norm: ClipAffine | Norm,
    *,
    gelu: bool = True,
) -> Callable[[Slab], Tensor]:
    """`first_conv` as a function of the slab, with the checks made and the weight laid out once."""
    if len(audio.lengths) != layout.clips or audio.table.device != layout.offsets.device:
        raise ValueError(
            f"the audio has {len(audio.lengths)} clips on {audio.table.device}, "
            f"but the layout {layout.clips} on {layout.offsets.device}"
        )
    if isinstance(norm, ClipAffine):
        if not norm.scale.shape == norm.shift.shape == (layout.clips, weight.shape[0]):
            raise ValueError("the folded group norm is for other clips or another weight")
        if bias is not None and backend.needs_grad(bias):
            # Its gradient is zero, but DDP refuses a parameter that gets none.
            norm = ClipAffine(norm.scale, norm.shift + 0 * bias)
        bias, (scale, shift), eps = None, norm, None
        gpu = _choose(audio, weight, stride, norm_weight=scale[0], norm_bias=shift[0])
    else:
        scale, shift, eps = norm.weight, norm.bias, norm.eps
        gpu = _choose(audio, weight, stride, bias=bias, norm_weight=scale, norm_bias=shift)
    training = backend.needs_grad(audio.samples, weight, bias, scale, shift)
    if isinstance(gpu, str):
        filters = plain.filters(weight)
        return lambda slab: plain.first_conv(
            audio, layout, slab._replace(zero_spare=True) if training else slab, filters, bias, stride, norm, gelu
        )
    from . import kernels

    layer = kernels.Layer(gpu, audio.table, layout, weight.shape[2], stride, eps, gelu)
    padded = kernels.padded(weight, backend.product_dtype(weight))
    if training:
        from .gradients import FirstConv

        return lambda slab: FirstConv.apply(layer, slab, padded, audio.samples, weight, bias, scale, shift)
    return lambda slab: kernels.first_conv(layer, slab, audio.samples, padded, bias, scale, shift)


def _choose(audio: Audio, weight: Tensor, stride: int, **vectors: Tensor | None) -> backend.Gpu | str:
    if weight.dim() != 3 or weight.shape[1] != 1 or stride < 1:
        raise ValueError(f"expected weight [channels, 1, taps] and a positive stride, not {weight.shape} and {stride}")
    backend.check_vectors(weight.shape[0], **vectors)
    if weight.shape[2] > MAX_TAPS:
        return "the patches are too long"
    if backend.needs_grad(audio.samples) and _overlap(audio):
        return "clips share samples, whose gradients would race"
    return backend.choose(audio.samples, weight, *vectors.values())


def _overlap(audio: Audio) -> bool:
    spans = sorted(span for span in zip(audio.starts, audio.lengths, strict=True) if span[1])
    return any(start + length > following for (start, length), (following, _) in pairwise(spans))
