"""The convolutional feature encoder: from samples to frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as checkpointed

from .. import ops
from ..ops import backend
from ..ops.first_conv import prepare_first_conv
from ..ops.strided_conv.plain import laid
from ..packing import Audio, Layout, Lengths
from . import config as configs
from .fusing import activation_of, is_gelu, obstacle
from .unpadded import Unpadded

CPU_SLAB = 240
"""Frames that go through all layers together on a CPU, few enough to stay in cache and be allocated from the heap."""

MAX_SAMPLES = 2**30
"""Per clip, 18 hours at 16 kHz. Positions within a clip are 32-bit."""


def count_frames(samples: int, kernels: Iterable[int], strides: Iterable[int]) -> int:
    """How many frames unpadded convolutions leave of a clip."""
    for kernel, stride in zip(kernels, strides, strict=True):
        samples = max(0, (samples - kernel) // stride + 1)
    return samples


def encode_rows(layers: Any, rows: Tensor, lengths: Lengths | None = None, *, checkpoint: bool = False) -> Tensor:
    """`encode_audio` in the reference module's shapes: `[clips, samples]` to `[clips, channels, frames]`."""
    audio = Audio.from_rows(rows, lengths)
    kernels, strides = zip(*((layer.conv.kernel_size[0], layer.conv.stride[0]) for layer in layers), strict=True)
    layout = Layout([count_frames(length, kernels, strides) for length in audio.lengths], rows.device)
    features = encode_audio(layers, audio, layout, checkpoint=checkpoint)
    if rows.is_cuda and torch.is_autocast_enabled("cuda") and getattr(layers[-1], "layer_norm", None):
        features = features.float()  # As the reference's last norm leaves them.
    return layout.unpack(features, count_frames(rows.shape[1], kernels, strides)).mT


def encode_audio(layers: Any, audio: Audio, layout: Layout, *, checkpoint: bool = False) -> Tensor:
    """Packed features, `[frames, channels]`. Each layer has a `conv`, an `activation` and perhaps a `layer_norm`.

    The batch runs through the layers as one sequence, in slabs, so that memory does not grow with it. With
    `checkpoint` that holds in training too: the backward pass computes each slab again.
    """
    if max(audio.lengths, default=0) > MAX_SAMPLES:
        raise ValueError(f"a clip has {max(audio.lengths):,} samples, and the limit is {MAX_SAMPLES:,}")
    convs = [layer.conv for layer in layers]
    if any(conv.padding != (0,) or conv.dilation != (1,) or conv.groups != 1 for conv in convs):
        raise ValueError("the feature encoder's convolutions must have no padding, dilation or groups")
    weight = convs[0].weight
    dtype = backend.product_dtype(weight)
    trained = _trained(layers, audio)
    if layout.frames == 0 or (trained and not any(layout.lengths)):
        zeros = weight.new_zeros(layout.frames, convs[-1].out_channels, dtype=dtype)
        # DDP refuses a parameter that gets no gradient.
        return sum((tensor[:0].sum().to(dtype) for tensor in trained), zeros)

    # Copies are made on every call, because a cached one could go stale without a sign.
    weights = [conv.weight.transpose(1, 2) for conv in convs[1:]]
    if not trained:
        return _encode(layers, [laid(one, dtype) for one in weights], audio, layout, _slab_size(weight.device))
    size, gpu = _slab_size(weight.device), backend.choose(audio.samples, weight)
    if checkpoint and size > CPU_SLAB:
        size //= 4  # Whole waves of tiles in all but the last layers, and a fraction of a fine-tuning batch.
    if isinstance(gpu, str) or not all(is_gelu(activation_of(layer)) for layer in layers):
        # PyTorch's own backward passes would carry one clip's NaN to the next, through the frames that straddle them.
        weights = [one.contiguous() for one in weights]
        clips = [_encode(layers, weights, *alone, size, True, checkpoint) for alone in _each_clip(audio, layout)]
        return layout.join(clips)
    # The kernels' nodes lay the weights out themselves, so that they save parameters and give gradients in their dtype.
    features = _encode(layers, weights, audio, layout, size, True, checkpoint)
    if layout.frames > sum(layout.lengths):
        used = torch.arange(layout.frames, device=features.device) < layout.offsets[-1]
        features = features.where(used[:, None], 0)
    return features


def _trained(layers: Any, audio: Audio) -> list[Tensor]:
    """The operands that take gradients. They are read by name, since FSDP may put plain tensors in their place."""
    if not torch.is_grad_enabled():
        return []
    modules = [module for layer in layers for module in layer._modules.values()]
    operands = [audio.samples, *(getattr(module, name, None) for module in modules for name in ("weight", "bias"))]
    return [operand for operand in operands if isinstance(operand, Tensor) and operand.requires_grad]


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
    layers: Any,
    weights: Sequence[Tensor],
    audio: Audio,
    layout: Layout,
    size: int,
    training: bool = False,
    checkpoint: bool = False,
) -> Tensor:
    """In slabs of `size` slots. `weights` are the later layers', taps first."""
    first, *later = layers
    weight, stride, norm, activation = first.conv.weight, first.conv.stride[0], first.layer_norm, activation_of(first)
    gelu = is_gelu(activation)
    if isinstance(norm, nn.GroupNorm):
        norm = ops.fold_group_norm(audio, weight, stride, first.layer_norm)
    first_conv = prepare_first_conv(audio, layout, weight, first.conv.bias, stride, norm, gelu=gelu)

    def encode_slab(slab: ops.Slab, *weights: Tensor) -> Tensor:
        x = first_conv(slab) if gelu else activation(first_conv(slab))
        for layer, weight in zip(later, weights, strict=True):
            x = _strided_layer(layer, weight, x)
        return x

    # In rows of the first layer's output: the step from one frame to the next, and all that one frame sees. `span` is
    # that with each layer's input rounded up to whole strides, which lets TMA read it.
    hop = field = span = 1
    for layer in later:
        taps, step = layer.conv.kernel_size[0], layer.conv.stride[0]
        field += (taps - 1) * hop
        span += (taps + -taps % step - 1) * hop
        hop *= step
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


def _strided_layer(layer: Any, weight: Tensor, x: Tensor) -> Tensor:
    conv, norm, activation = layer.conv, layer._modules.get("layer_norm"), activation_of(layer)
    gelu = is_gelu(activation)
    x = ops.strided_conv(x, weight, conv.bias, conv.stride[0], gelu=gelu and norm is None)
    if norm is not None:
        x = ops.layer_norm(x, norm, gelu=gelu, dtype=x.dtype)
    return x if gelu else activation(x)


class ConvLayer(nn.Module):
    """One layer's parameters. Its `forward` runs only when a hook or a wrapper keeps the encoder from being fused."""

    def __init__(self, config: configs.Config, index: int) -> None:
        super().__init__()
        inputs, outputs = (1, *config.conv_dim)[index : index + 2]
        self.conv = nn.Conv1d(
            inputs, outputs, config.conv_kernel[index], config.conv_stride[index], bias=config.conv_bias
        )
        self.layer_norm: nn.Module | None = None
        if config.feat_extract_norm == "layer":
            self.layer_norm = nn.LayerNorm(outputs)
        elif index == 0:
            self.layer_norm = nn.GroupNorm(outputs, outputs)
        self.activation = configs.activation(config)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        if isinstance(self.layer_norm, nn.LayerNorm):
            x = self.layer_norm(x.mT).mT
        elif self.layer_norm is not None:
            x = self.layer_norm(x)
        return self.activation(x)


class FeatureEncoder(nn.Module):
    """Replaces `Wav2Vec2FeatureEncoder`. `config` is a `Wav2Vec2Config` or our `Config`."""

    def __init__(self, config: configs.Config) -> None:
        super().__init__()
        if config.feat_extract_norm not in ("group", "layer"):
            raise ValueError(f"feat_extract_norm must be 'group' or 'layer', not {config.feat_extract_norm!r}")
        self.conv_layers = nn.ModuleList(ConvLayer(config, index) for index in range(len(config.conv_dim)))
        self._requires_grad = True

    def _freeze_parameters(self) -> None:
        """What `freeze_feature_encoder` calls in transformers."""
        self.requires_grad_(False)
        self._requires_grad = False

    def forward(self, input_values: Tensor, lengths: Lengths | None = None) -> Tensor:
        """`[clips, samples]` to `[clips, channels, frames]`.

        With `lengths`, in samples, each row is what its clip would give alone, followed by zeros.
        """
        if not obstacle(self._modules):
            return encode_rows(self.conv_layers, input_values, lengths)
        audio = Audio.from_rows(input_values, lengths)
        x = audio.to_rows(input_values.shape[1]).to(next(self.parameters()).dtype)[:, None]
        with Unpadded(x.shape[2], torch.tensor(audio.lengths)) as unpadded:
            for layer in self.conv_layers:
                x = layer(x)
        return unpadded.zero_padding(x)
