"""The convolutional position embedding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _WeightNorm, weight_norm

from .. import ops
from ..packing import Layout, Lengths
from . import config as configs
from .fusing import activation_of, is_gelu, obstacle
from .unpadded import is_exporting


def embed_positions(module: Any, x: Tensor, layout: Layout, *, residual: bool) -> Tensor:
    """The embedding of packed `x`, plus `x` if asked.

    `module` has a `conv` and perhaps HuBERT's `batch_norm` before it, or else data2vec's stack of `layers`.
    """
    children = module._modules
    if "layers" in children:
        out = _stack(module.layers, x, layout)
    else:
        activation, batch_norm = activation_of(module), children.get("batch_norm")
        gelu = is_gelu(activation)
        fused = residual and gelu and batch_norm is None
        out = _convolve(module.conv, x if batch_norm is None else batch_norm(x), layout, gelu, fused)
        if fused:
            return out
        out = out if gelu else activation(out)
    return x + out if residual else out


def _stack(layers: Any, x: Tensor, layout: Layout) -> Tensor:
    """Convolution, a norm with no parameters, and the activation, several times over."""
    ones, zeros = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
    for layer in layers:
        gelu = is_gelu(layer.activation)
        x = _convolve(layer.conv, x, layout, False, False)
        x = ops.layer_norm(x, ops.Norm(ones, zeros, layer.layer_norm.eps), gelu=gelu)
        x = x if gelu else layer.activation(x)
    return x


def _convolve(conv: Any, x: Tensor, layout: Layout, gelu: bool, residual: bool) -> Tensor:
    weight, magnitude = _weight_and_magnitude(conv)
    return ops.positional_conv(x, layout, weight, conv.bias, magnitude=magnitude, gelu=gelu, residual=residual)


def embed_rows(module: Any, rows: Tensor, lengths: Lengths | None = None) -> Tensor:
    """`embed_positions` in the reference module's shapes, `[clips, frames, channels]`."""
    layout = Layout.of_rows(rows, lengths)
    return layout.unpack(embed_positions(module, layout.pack(rows), layout, residual=False), rows.shape[1])


def _weight_and_magnitude(conv: Any) -> tuple[Tensor, Tensor | None]:
    """Weight norm's v and g, for the kernel to combine. Any other parametrisation is left to compute itself."""
    steps: Any = getattr(conv._modules.get("parametrizations"), "weight", ())
    if len(steps) == 1 and type(steps[0]) is _WeightNorm and steps[0].dim == 2:
        return steps.original1, steps.original0
    return conv.weight, None


class PositionalConv(nn.Module):
    """Replaces `Wav2Vec2PositionalConvEmbedding`. `config` is a `Wav2Vec2Config` or our `Config`."""

    def __init__(self, config: configs.Config) -> None:
        super().__init__()
        channels, taps = config.hidden_size, config.num_conv_pos_embeddings
        conv = nn.Conv1d(channels, channels, taps, padding=taps // 2, groups=config.num_conv_pos_embedding_groups)
        self.conv = weight_norm(conv, dim=2)
        self.activation = configs.activation(config)

    def forward(self, hidden_states: Tensor, lengths: Lengths | None = None) -> Tensor:
        """The embedding to add to `hidden_states`, `[clips, frames, channels]`.

        With `lengths`, in frames, each row is what its clip would give alone, followed by zeros.
        """
        if not (is_exporting() or obstacle(self._modules)):
            return embed_rows(self, hidden_states, lengths)
        width, device = hidden_states.shape[1], hidden_states.device
        ends = width if lengths is None else torch.as_tensor(lengths, device=device)[:, None]
        padding = (torch.arange(width, device=device) >= ends)[..., None]
        out = self.conv(hidden_states.masked_fill(padding, 0).transpose(1, 2))[..., :width]
        return self.activation(out).transpose(1, 2).masked_fill(padding, 0)
