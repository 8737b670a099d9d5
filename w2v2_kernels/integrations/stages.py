"""`Wav2Vec2Model` from samples to hidden states, packed.

A stage that `routes` keeps off the packed route is unpacked, called as the stock module that it is, and packed again.
Hooks then see stock's shapes, and each clip still gets the result that it would get alone.
"""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.masking_utils import create_bidirectional_mask
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from .. import ops
from ..nn.encoder_layer import Stream
from ..nn.feature_encoder import count_frames, encode_audio
from ..nn.fusing import dropout_rate, project
from ..nn.positional_conv import embed_positions
from ..nn.unpadded import Unpadded
from ..packing import Audio, Layout
from . import layers, routes, sharding
from .augmenting import spec_augment


class Frames(NamedTuple):
    """Packed frames, and the width of the rectangle that stock would hold them in."""

    packed: Tensor
    layout: Layout
    width: int

    def rows(self, fill: Tensor | None = None) -> Tensor:
        return self.layout.unpack(self.packed, self.width, fill)

    def mask(self) -> Tensor | None:
        return None if self.layout.is_dense(self.width) else self.layout.mask(self.width)

    def holding(self, packed: Tensor) -> "Frames":
        return Frames(packed, self.layout, self.width)

    def from_rows(self, rows: Tensor) -> "Frames":
        return self.holding(self.layout.pack(rows.to(self.layout.table.device)))


def run(
    model: Any,
    audio: Audio,
    samples: int,
    *,
    lengths: tuple[int, ...] | None = None,
    mask_time_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Frames, Frames]:
    """The last hidden states and the normalised features.

    Args:
        samples: The width to which stock would have padded the audio.
        lengths: The clips' lengths, where `audio` also holds padding for the group norm to see.
        kwargs: Those of the stock `forward`.
    """
    kernels, strides = conv_geometry(model)
    device = audio.samples.device
    layout = Layout([count_frames(length, kernels, strides) for length in lengths or audio.lengths], device)
    empty = Frames(audio.samples, layout, count_frames(samples, kernels, strides))
    draws = ops.Draws(device)
    hidden, features = _project_features(model, _encode_audio(model, audio, samples, empty), draws)
    if mask_time_indices is not None or model.training:
        hidden = hidden.holding(spec_augment(model, hidden.packed, layout, hidden.width, mask_time_indices))
    hidden = _encode(model, hidden, draws, kwargs)
    return (hidden if model.adapter is None else _adapt(model.adapter, hidden)), features


def conv_geometry(model: Any) -> tuple[list[int], list[int]]:
    """Kernel sizes and strides. The modules outrank the config: people shorten a stride to get more frames."""
    stack = getattr(model.feature_extractor, "conv_layers", ())
    convs = [conv for layer in stack if isinstance(conv := layer._modules.get("conv"), torch.nn.Conv1d)]
    if len(convs) != len(model.config.conv_kernel):
        return model.config.conv_kernel, model.config.conv_stride
    return [conv.kernel_size[0] for conv in convs], [conv.stride[0] for conv in convs]


def samples_per_output(model: Any) -> int:
    """The step from one frame of the model's output to the next, after any adapter."""
    config = model.config
    pooling = config.adapter_stride**config.num_adapter_layers if config.add_adapter else 1
    return math.prod(conv_geometry(model)[1]) * pooling


def _encode_audio(model: Any, audio: Audio, samples: int, frames: Frames) -> Frames:
    module = model.feature_extractor
    # What FSDP stores is not what it computes with, and it has cast the audio to that already.
    dtype = (audio.samples if is_fsdp_managed_module(module) else next(module.parameters())).dtype
    if frames.layout.frames == 0:
        return frames.holding(audio.samples.new_zeros(0, model.config.conv_dim[-1], dtype=dtype))
    if not routes.feature_encoder(model):
        packed = encode_audio(module.conv_layers, audio, frames.layout, checkpoint=routes.is_checkpointed(module))
        return frames.holding(start_graph(module, packed))

    sees_padding = model.config.feat_extract_norm == "group" and min(audio.lengths) < samples
    if sees_padding and (routes.is_checkpointed(module) or type(module) is not stock.Wav2Vec2FeatureEncoder):
        # `Unpadded` would miss the first layer's second run in the backward pass, and a norm of another class's own.
        clips = [(audio.clip(index), length) for index, length in enumerate(frames.layout.lengths) if length]
        return frames.holding(torch.cat([module(clip[None].to(dtype))[0, :, :length].T for clip, length in clips]))
    with Unpadded(samples, audio.lengths) if sees_padding else nullcontext():
        rows = module(audio.to_rows(samples).to(dtype))
    return frames.from_rows(rows.mT)


def start_graph(feature_encoder: Any, features: Tensor) -> Tensor:
    """Stock does this to the waveform: reentrant checkpointing gives no gradients unless its input needs them."""
    return features.requires_grad_() if feature_encoder.training and feature_encoder._requires_grad else features


def _project_features(model: Any, frames: Frames, draws: ops.Draws) -> tuple[Frames, Frames]:
    module = model.feature_projection
    if routes.feature_projection(model):
        hidden, features = module(frames.rows())
        return frames.from_rows(hidden), frames.from_rows(features)
    features = ops.layer_norm(frames.packed, module.layer_norm)
    hidden = ops.activate(project(module.projection, features), dropout=draws(dropout_rate(module.dropout)))
    return frames.holding(hidden), frames.holding(features)


def _encode(model: Any, frames: Frames, draws: ops.Draws, kwargs: dict[str, Any]) -> Frames:
    encoder, layout = model.encoder, frames.layout
    if routes.encoder(model, asks_for(model, kwargs, "output_attentions")) and frames.width:
        return frames.from_rows(encoder(frames.rows(), attention_mask=frames.mask(), **kwargs)[0])

    pre_norm = isinstance(encoder, stock.Wav2Vec2EncoderStableLayerNorm)
    recording = asks_for(model, kwargs, "output_hidden_states")
    x = embed_positions(encoder.pos_conv_embed, frames.packed, layout, residual=True)
    x = x if pre_norm else ops.layer_norm(x, encoder.layer_norm)
    stream = Stream(ops.activate(x, dropout=draws(dropout_rate(encoder.dropout))))
    rows, stream = _through_rows(frames, stream) if recording else (None, stream)
    for layer in _after_layerdrop(encoder):
        if (routes.layer(layer) or (recording and sharding.is_sharded(layer))) and frames.width:
            rows = frames.holding(stream.total()).rows()
            mask = create_bidirectional_mask(config=model.config, inputs_embeds=rows, attention_mask=frames.mask())
            rows = layer(rows, attention_mask=mask, **kwargs)
            stream = Stream(frames.from_rows(rows).packed)
            continue
        stream = layers.run(layer, stream, layout, draws)
        if recording:
            # The only hooks here are transformers' recorders. They know which states this release wants.
            inputs, (rows, stream) = (rows,), _through_rows(frames, stream)
            for recorder in layer._forward_hooks.values():
                recorder(layer, inputs, rows)
    return frames.holding(stream.norm(encoder.layer_norm) if pre_norm else stream.total())


def _through_rows(frames: Frames, stream: Stream) -> tuple[Tensor, Stream]:
    """A hidden state, and the stream to go on with. As in stock, the loss has a gradient with respect to that state."""
    rows = frames.holding(stream.total()).rows()
    return rows, Stream(frames.from_rows(rows).packed) if rows.requires_grad else stream


def _after_layerdrop(encoder: Any) -> Iterable[Any]:
    """The layers to run, by stock's draws. Ranks that share the weights must all run every layer."""
    rate = encoder.config.layerdrop
    if not encoder.training or rate == 0 or is_fsdp_managed_module(encoder) or is_deepspeed_zero3_enabled():
        return encoder.layers
    return [layer for layer in encoder.layers if torch.rand([], device="cpu").item() >= rate]


def _adapt(adapter: Any, frames: Frames) -> Frames:
    rows = frames.rows() if frames.width else frames.packed.new_zeros(frames.layout.clips, 1, frames.packed.shape[1])
    with Unpadded(rows.shape[1], frames.layout.lengths) as unpadded:
        rows = adapter(rows)
    layout = Layout(unpadded.lengths[rows.shape[1]], frames.packed.device)
    return Frames(rows, layout, rows.shape[1] if frames.width else 0).from_rows(rows)


def asks_for(model: Any, kwargs: dict[str, Any], output: str) -> bool:
    """Whether the call or the config asks for `output`. Layer 0 can be asked for as `output_hidden_states=0`."""
    request = kwargs.get(output, getattr(model.config, output, None))
    return request is not None and request is not False
