"""The feature encoder's stack of convolutions: from samples to packed frames, in slabs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as checkpointed

from .. import ops
from ..ops import backend
from ..ops.first_conv import prepare_first_conv
from ..packing import Audio, Layout, Lengths
from .fusing import activation_of, is_gelu, norm_of, weight_and_bias
from .unpadded import check_groups

CPU_SLAB = 128
"""Frames that go through all layers together on a CPU, few enough to stay in cache and be allocated from the heap."""

MAX_SAMPLES = 2**30
"""Per clip, 18 hours at 16 kHz. Positions within a clip are 32-bit."""


class Conv(NamedTuple):
    """One layer. `norm` has a weight, a bias and an eps. Only the first may be `over_time`, which is a group norm."""

    weight: Tensor
    bias: Tensor | None
    stride: int
    norm: Any
    over_time: bool
    activation: Callable[[Tensor], Tensor]

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, *(() if self.norm is None else (self.norm.weight, self.norm.bias))


def read_convs(layers: Any) -> list[Conv]:
    """Of a feature encoder's `conv_layers`."""
    convs = []
    for layer in layers:
        conv, norm = layer._modules["conv"], layer._modules.get("layer_norm")
        if conv.padding != (0,) or conv.dilation != (1,) or conv.groups != 1:
            raise ValueError("the feature encoder's convolutions must have no padding, dilation or groups")
        if over_time := isinstance(norm, nn.GroupNorm):
            check_groups(norm.num_groups, norm.num_channels)
        norm = None if norm is None else norm_of(norm)
        convs.append(Conv(*weight_and_bias(conv), conv.stride[0], norm, over_time, activation_of(layer)))
    return convs


def field_and_hop(kernels: Iterable[int], strides: Iterable[int]) -> tuple[int, int]:
    """How many inputs one frame of unpadded convolutions sees, and the step from one frame to the next."""
    field = hop = 1
    for kernel, stride in zip(kernels, strides, strict=True):
        field, hop = field + (kernel - 1) * hop, hop * stride
    return field, hop


def count_frames(samples: int, kernels: Iterable[int], strides: Iterable[int]) -> int:
    """How many frames those leave of a clip."""
    field, hop = field_and_hop(kernels, strides)
    return (samples - field) // hop + 1 if samples >= field else 0


def encode_rows(
    convs: Sequence[Conv], rows: Tensor, lengths: Lengths | None = None, *, checkpoint: bool = False
) -> Tensor:
    """`encode_audio` from `[clips, samples]` to `[clips, frames, channels]`."""
    audio = Audio.from_rows(rows, lengths)
    kernels, strides = [conv.weight.shape[2] for conv in convs], [conv.stride for conv in convs]
    layout = Layout([count_frames(length, kernels, strides) for length in audio.lengths], rows.device)
    features = encode_audio(convs, audio, layout, checkpoint=checkpoint).to(rows_dtype(convs, rows))
    return layout.unpack(features, count_frames(rows.shape[1], kernels, strides))


def rows_dtype(convs: Sequence[Conv], rows: Tensor) -> torch.dtype:
    """The reference's, whose last norm leaves float32 under CUDA's autocast."""
    widened = rows.is_cuda and backend.autocast_dtype(convs[0].weight) and convs[-1].norm is not None
    return torch.float32 if widened else backend.product_dtype(convs[0].weight)


def encode_audio(convs: Sequence[Conv], audio: Audio, layout: Layout, *, checkpoint: bool = False) -> Tensor:
    """Packed features, `[frames, channels]`.

    The batch runs through the layers as one sequence, in slabs, so that memory does not grow with it. With
    `checkpoint` that holds in training too: the backward pass computes each slab again.
    """
    if max(audio.lengths, default=0) > MAX_SAMPLES:
        raise ValueError(f"a clip has {max(audio.lengths):,} samples, and the limit is {MAX_SAMPLES:,}")
    weight = convs[0].weight
    dtype = backend.product_dtype(weight)
    trained = _trained(convs, audio)
    if layout.frames == 0 or (trained and not any(layout.lengths)):
        zeros = weight.new_zeros(layout.frames, len(convs[-1].weight), dtype=dtype)
        # DDP refuses a parameter that gets no gradient.
        return sum((tensor[:0].sum().to(dtype) for tensor in trained), zeros)

    # Copies are made on every call, because a cached one could go stale without a sign.
    weights = [conv.weight.transpose(1, 2) for conv in convs[1:]]
    if not trained:
        if not (weight.is_cpu and layout.frames < CPU_SLAB):  # For a single slab, the plain form knows best.
            weights = _laid_together(weights, dtype)
        return _encode(convs, weights, audio, layout, _slab_size(weight.device))
    size, gpu = _slab_size(weight.device), backend.choose(audio.samples, weight)
    if checkpoint and size > CPU_SLAB:
        size //= 4  # Whole waves of tiles in all but the last layers, and a fraction of a fine-tuning batch.
    if isinstance(gpu, str) or not all(is_gelu(conv.activation) for conv in convs):
        # PyTorch's own backward passes would carry one clip's NaN to the next, through the frames that straddle them.
        weights = [one.contiguous() for one in weights]
        clips = [_encode(convs, weights, *alone, size, True, checkpoint) for alone in _each_clip(audio, layout)]
        return layout.join(clips)
    # The kernels' nodes lay the weights out themselves, so that they save parameters and give gradients in their dtype.
    return layout.zero_spare(_encode(convs, weights, audio, layout, size, True, checkpoint))


def _laid_together(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each in `dtype`, as the products read it. Neighbours of one shape share a launch."""
    if weights and weights[0].is_cpu and dtype == torch.float32:
        # There the plain form takes one tap at a time.
        return [backend.dense(weight.transpose(0, 1), dtype).transpose(0, 1) for weight in weights]
    runs = [list(run) for _, run in groupby(weights, Tensor.size)]
    return [weight for run in runs for weight in backend.dense(torch.stack(run), dtype).unbind()]


def _trained(convs: Sequence[Conv], audio: Audio) -> list[Tensor]:
    """The operands that take gradients."""
    if not torch.is_grad_enabled():
        return []
    operands = [audio.samples, *(tensor for conv in convs for tensor in conv.tensors())]
    return [operand for operand in operands if operand is not None and operand.requires_grad]


def _each_clip(audio: Audio, layout: Layout) -> Iterator[tuple[Audio, Layout]]:
    """Each clip that has frames, as a batch of its own."""
    device = audio.samples.device
    clips: Iterable[Tensor] = map(audio.clip, range(len(audio.lengths)))
    if audio.samples.requires_grad:
        # One gather, because autograd would make a gradient the size of the batch for every slice.
        spans = zip(audio.starts, audio.lengths, strict=True)
        index = torch.cat([torch.arange(start, start + length, device=device) for start, length in spans])
        clips = audio.samples.index_select(0, index).split(list(audio.lengths))
    for clip, frames in zip(clips, layout.lengths, strict=False):
        if frames:
            yield Audio.from_packed(clip, [len(clip)]), Layout([frames], device)


def _encode(
    convs: Sequence[Conv],
    weights: Sequence[Tensor],
    audio: Audio,
    layout: Layout,
    size: int,
    training: bool = False,
    checkpoint: bool = False,
) -> Tensor:
    """In slabs of `size` slots. `weights` are the later layers', taps first."""
    first, *later = convs
    gelu = is_gelu(first.activation)
    norm = ops.fold_group_norm(audio, first.weight, first.stride, first.norm) if first.over_time else first.norm
    first_conv = prepare_first_conv(audio, layout, first.weight, first.bias, first.stride, norm, gelu=gelu)

    def encode_slab(slab: ops.Slab, *weights: Tensor) -> Tensor:
        x = first_conv(slab) if gelu else first.activation(first_conv(slab))
        for conv, weight in zip(later, weights, strict=True):
            x = _strided_layer(conv, weight, x)
        return x

    # In rows of the first layer's output: the step from one frame to the next, and all that one frame sees. `span` is
    # that with each layer's input rounded up to whole strides, which lets TMA read it.
    strides, kernels = [conv.stride for conv in later], [conv.weight.shape[2] for conv in later]
    field, hop = field_and_hop(kernels, strides)
    span, _ = field_and_hop([taps + -taps % step for taps, step in zip(kernels, strides, strict=True)], strides)
    gap = (field - 1) // hop
    slots = layout.frames + (layout.clips - 1) * gap

    run: Callable[..., Tensor] = encode_slab
    if checkpoint:
        run = partial(checkpointed, encode_slab, use_reentrant=False, preserve_rng_state=False)
    slabs = [
        run(ops.Slab(slot, (min(size, slots - slot) - 1) * hop + span, hop, gap, zero_spare=training), *weights)
        for slot in range(0, slots, size)
    ]
    return layout.close_gaps(slabs[0] if len(slabs) == 1 else torch.cat(slabs), gap)


def _slab_size(device: torch.device) -> int:
    gpu = backend.probe(device)
    if isinstance(gpu, str):
        return CPU_SLAB if device.type == "cpu" else 4096
    # Every layer then has whole waves of tiles. One frame fewer leaves room for the overlap.
    return 64 * gpu.multiprocessors - 1


def _strided_layer(conv: Conv, weight: Tensor, x: Tensor) -> Tensor:
    gelu = is_gelu(conv.activation)
    x = ops.strided_conv(x, weight, conv.bias, conv.stride, gelu=gelu and conv.norm is None)
    if conv.norm is not None:
        x = ops.layer_norm(x, conv.norm, gelu=gelu, dtype=x.dtype)
    return x if gelu else conv.activation(x)
