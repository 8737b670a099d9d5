"""The convolutional feature encoder: from samples to frames."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import backend
from ..packing import Audio, Layout, Lengths
from . import config as configs
from .fusing import is_gelu, obstacle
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

    The batch runs through the layers as one sequence, in slabs, so that memory does not grow with it.
    """
    if max(audio.lengths, default=0) > MAX_SAMPLES:
        raise ValueError(f"a clip has {max(audio.lengths):,} samples, and the limit is {MAX_SAMPLES:,}")
    first, *later = layers
    convs = [layer.conv for layer in layers]
    if any(conv.padding != (0,) or conv.dilation != (1,) or conv.groups != 1 for conv in convs):
        raise ValueError("the feature encoder's convolutions must have no padding, dilation or groups")
    weight, stride, norm = convs[0].weight, convs[0].stride[0], first.layer_norm
    dtype = backend.product_dtype(weight)
    if layout.frames == 0:
        return weight.new_zeros(0, convs[-1].out_channels, dtype=dtype)
    if isinstance(norm, nn.GroupNorm):
        norm = ops.fold_group_norm(audio, weight, stride, first.layer_norm)
    weights = [_taps_first(conv.weight, dtype) for conv in convs[1:]]

    # In rows of the first layer's output: the step from one frame to the next, and all that one frame sees. `span` is
    # that with each layer's input rounded up to whole strides, which lets TMA read it.
    hop = field = span = 1
    for conv in convs[1:]:
        taps, step = conv.kernel_size[0], conv.stride[0]
        field += (taps - 1) * hop
        span += (taps + -taps % step - 1) * hop
        hop *= step
    gap = (field - 1) // hop
    slots = layout.frames + (layout.clips - 1) * gap

    slabs = []
    size = _slab_size(weight.device)
    for slot in range(0, slots, size):
        slab = ops.Slab(slot, (min(size, slots - slot) - 1) * hop + span, hop, gap)
        gelu = is_gelu(first.activation)
        x = ops.first_conv(audio, layout, slab, weight, convs[0].bias, stride, norm, gelu=gelu)
        x = x if gelu else first.activation(x)
        for layer, relaid in zip(later, weights, strict=True):
            x = _strided_layer(layer, relaid, x)
        slabs.append(x)
    return layout.close_gaps(slabs[0] if len(slabs) == 1 else torch.cat(slabs), gap)


def _taps_first(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy on every call, because a cached one could go stale without a sign."""
    return backend.dense(weight.transpose(1, 2), dtype)


def _slab_size(device: torch.device) -> int:
    gpu = backend.probe(device)
    if isinstance(gpu, str):
        return CPU_SLAB if device.type == "cpu" else 4096
    # Every layer then has whole waves of tiles. One frame fewer leaves room for the overlap.
    return 64 * gpu.multiprocessors - 1


def _strided_layer(layer: Any, weight: Tensor, x: Tensor) -> Tensor:
    conv, norm, activation = layer.conv, layer._modules.get("layer_norm"), layer.activation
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
        with Unpadded(x.shape[2], audio.lengths) as unpadded:
            for layer in self.conv_layers:
                x = layer(x)
        return unpadded.zero_padding(x)
