"""The convolutional feature encoder as a module."""

from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops.backend import autocast_dtype
from ..ops.library import operator
from ..packing import Audio, Lengths, is_traced
from . import config as configs
from .conv_stack import Conv, count_frames, encode_rows, field_and_hop, read_convs, rows_dtype
from .fusing import is_gelu, obstacle
from .unpadded import Unpadded, is_exporting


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

    def count_frames(self, lengths: Lengths) -> Tensor:
        """How many frames there are in clips of these many samples."""
        layers: Any = self.conv_layers
        field, hop = field_and_hop([one.conv.kernel_size[0] for one in layers], [one.conv.stride[0] for one in layers])
        return (torch.as_tensor(lengths) + hop - field).clamp(min=0) // hop

    def forward(self, input_values: Tensor, lengths: Lengths | None = None) -> Tensor:
        """`[clips, samples]` to `[clips, channels, frames]`.

        With `lengths`, in samples, each row is what its clip would give alone, followed by zeros.
        """
        if not (is_exporting() or obstacle(self._modules)):
            convs = read_convs(self.conv_layers)
            if not is_traced():
                return encode_rows(convs, input_values, lengths).mT
            if all(is_gelu(conv.activation) for conv in convs):
                return _as_operator(convs, input_values, lengths).mT
        if not (is_traced() or is_exporting()):
            Audio.from_rows(input_values, lengths)  # For its checks.
        x = input_values.to(next(self.parameters()).dtype)[:, None]
        if lengths is None:
            return self._call_layers(x)
        with Unpadded(x.shape[2], torch.as_tensor(lengths)) as unpadded:
            return unpadded.zero_padding(self._call_layers(unpadded.zero_padding(x)))

    def _call_layers(self, x: Tensor) -> Tensor:
        for layer in self.conv_layers:
            x = layer(x)
        return x


def _as_operator(convs: list[Conv], rows: Tensor, lengths: Lengths | None) -> Tensor:
    """The loop over slabs depends on the lengths, so a compiler gets the whole stack as one operator."""
    norms = [conv.norm for conv in convs if conv.norm is not None]
    return torch.ops.w2v2_kernels.feature_encoder(
        rows, None if lengths is None else torch.as_tensor(lengths),
        [conv.weight for conv in convs], [conv.bias for conv in convs if conv.bias is not None],
        [conv.stride for conv in convs], [norm.weight for norm in norms], [norm.bias for norm in norms],
        [norm.eps for norm in norms], convs[0].over_time, autocast_dtype(convs[0].weight),
    )  # fmt: skip


def _convs(
    weights: list[Tensor], biases: list[Tensor], strides: list[int], gains: list[Tensor], offsets: list[Tensor],
    eps: list[float], over_time: bool,
) -> list[Conv]:  # fmt: skip
    """Biases and norms are those of the first layers, as many as have one."""
    layers = zip_longest(weights, biases, strides, map(ops.Norm, gains, offsets, eps))
    return [Conv(*layer, over_time and index == 0, F.gelu) for index, layer in enumerate(layers)]


def _features(rows: Tensor, lengths: Tensor | None, *layers: Any) -> Tensor:
    convs = _convs(*layers)
    frames = count_frames(rows.shape[1], [conv.weight.shape[2] for conv in convs], [conv.stride for conv in convs])
    return rows.new_empty(rows.shape[0], frames, convs[-1].weight.shape[0], dtype=rows_dtype(convs, rows))


@operator(_features, reads_lengths=True)
def _feature_encoder(
    rows: Tensor, lengths: Tensor | None, weights: list[Tensor], biases: list[Tensor], strides: list[int],
    gains: list[Tensor], offsets: list[Tensor], eps: list[float], over_time: bool,
) -> Tensor:  # fmt: skip
    return encode_rows(_convs(weights, biases, strides, gains, offsets, eps, over_time), rows, lengths)
