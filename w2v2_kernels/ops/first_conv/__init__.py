"""The feature encoder's first layer: convolution of the waveform, group or layer norm, and GELU, in one write.

Its output is the largest tensor in the model, so it is made a slab at a time, on a grid of *slots*. A slot is as many
rows of this layer as there are per frame of the whole encoder. Each clip gets a slot per frame and then a gap of spare
slots, so that the later layers can treat the batch as one sequence and still no frame depends on the next clip.
"""

from torch import Tensor

from ...packing import Audio, Layout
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
    gpu, weight = _prepare(audio, weight, stride, norm_weight=norm.weight, norm_bias=norm.bias)
    if isinstance(gpu, str):
        return plain.fold_group_norm(audio, weight, stride, norm)
    from . import kernels

    return kernels.fold_group_norm(gpu, audio, weight, stride, norm)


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
    """`[slab.rows, channels]` of the layer's output. Rows that reach past their clip mean nothing.

    `layout` has the clips' frames at the end of the feature encoder, and `weight` is `[channels, 1, taps]`. `norm` is
    a layer norm's parameters, or what `fold_group_norm` returned.
    """
    if len(audio.lengths) != layout.clips or audio.table.device != layout.table.device:
        raise ValueError(
            f"the audio has {len(audio.lengths)} clips on {audio.table.device}, "
            f"but the layout {layout.clips} on {layout.table.device}"
        )
    if isinstance(norm, ClipAffine):
        if not norm.scale.shape == norm.shift.shape == (layout.clips, weight.shape[0]):
            raise ValueError("the folded group norm is for other clips or another weight")
        if bias is not None and backend.needs_grad(bias):
            # Its gradient is zero, but DDP refuses a parameter that gets none.
            norm = ClipAffine(norm.scale, norm.shift + 0 * bias)
        bias, scale, shift = None, norm.scale[0], norm.shift[0]
    else:
        scale, shift = norm.weight, norm.bias
    gpu, weight = _prepare(audio, weight, stride, bias=bias, norm_weight=scale, norm_bias=shift)
    if isinstance(gpu, str):
        return plain.first_conv(audio, layout, slab, weight, bias, stride, norm, gelu)
    from . import kernels

    return kernels.first_conv(gpu, audio, layout, slab, weight, bias, stride, norm, gelu)


def _prepare(audio: Audio, weight: Tensor, stride: int, **vectors: Tensor | None) -> tuple[backend.Gpu | str, Tensor]:
    if weight.dim() != 3 or weight.shape[1] != 1 or stride < 1:
        raise ValueError(f"expected weight [channels, 1, taps] and a positive stride, not {weight.shape} and {stride}")
    backend.check_vectors(weight.shape[0], **vectors)
    gpu = backend.choose(audio.samples, weight, *vectors.values())
    if weight.shape[2] > MAX_TAPS:
        gpu = "the patches are too long"
    return gpu, backend.dense(weight[:, 0], backend.product_dtype(weight))
