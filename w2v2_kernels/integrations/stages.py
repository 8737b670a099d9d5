"""A base model from samples to hidden states, packed.

A stage that `routes` keeps off the packed route is unpacked, called as the stock module that it is, and packed again.
Hooks then see stock's shapes, and each clip still gets the result that it would get alone.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.fsdp import is_fsdp_managed_module

from .. import ops
from ..nn.conv_stack import count_frames, encode_audio, read_convs
from ..nn.encoder_layer import Stream
from ..nn.fusing import dropout_rate, project
from ..nn.positional_conv import embed_positions
from ..nn.unpadded import Unpadded
from ..packing import Audio, Layout
from . import layers, routes, sharding
from .augmenting import spec_augment
from .families import family_of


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


class Stages:
    """The stages of one call.

    Args:
        samples: The width to which stock would have padded the audio.
        lengths: The clips' lengths, where `audio` also holds padding for the group norm to see.
        kwargs: Those of the stock `forward`.
    """

    def __init__(
        self, model: Any, audio: Audio, samples: int, lengths: Sequence[int] | None = None, /, **kwargs: Any
    ) -> None:
        self.model, self.family, self.audio, self.samples, self.kwargs = model, family_of(model), audio, samples, kwargs
        self.encoder = self.family.encoder(model)
        geometry, device = conv_geometry(model), audio.samples.device
        layout = Layout([count_frames(length, *geometry) for length in lengths or audio.lengths], device)
        self.frames = Frames(audio.samples, layout, count_frames(samples, *geometry))
        self.draws = ops.Draws(device, one_seed=True)

    def outputs(self, graphs: Any, mask_time_indices: Tensor | None = None) -> tuple[Frames, Frames]:
        """The model's last hidden states and normalised features, from one of `graphs` if that fits."""
        replayed = graphs.run(self) if graphs and mask_time_indices is None else None
        hidden, features = replayed or self.run(mask_time_indices)
        adapter = self.model._modules.get("adapter")
        return (hidden if adapter is None else _adapt(adapter, hidden)), features

    def run(self, mask_time_indices: Tensor | None = None) -> tuple[Frames, Frames]:
        """Up to any adapter."""
        model = self.model
        hidden, features = self.project(self.encode_audio())
        if mask_time_indices is not None or (model.training and hasattr(model, "_mask_hidden_states")):
            hidden = hidden.holding(spec_augment(model, hidden.packed, hidden.layout, hidden.width, mask_time_indices))
        return self.encode(hidden), features

    def encode_audio(self) -> Frames:
        model, family, audio, frames, samples = self.model, self.family, self.audio, self.frames, self.samples
        module = model.feature_extractor
        # What FSDP stores is not what it computes with, and it has cast the audio to that already.
        dtype = (audio.samples if is_fsdp_managed_module(module) else next(module.parameters())).dtype
        if frames.layout.frames == 0:
            return frames.holding(audio.samples.new_zeros(0, family.configured_convs(model)[2], dtype=dtype))
        if not routes.feature_encoder(family, model):
            convs = read_convs(module.conv_layers)
            packed = encode_audio(convs, audio, frames.layout, checkpoint=routes.is_checkpointed(module))
            return frames.holding(start_graph(module, packed))

        def call(rows: Tensor, lengths: Sequence[int]) -> Tensor:
            return family.call_feature_encoder(module, rows.to(dtype), torch.tensor(lengths, device=rows.device))

        sees_padding = family.has_group_norm(model) and min(audio.lengths) < samples
        if sees_padding and (routes.is_checkpointed(module) or not type(module).__module__.startswith(family.module)):
            # `Unpadded` would miss the first layer's second run in the backward pass, and another class's own norm.
            clips = [(audio.clip(index), length) for index, length in enumerate(frames.layout.lengths) if length]
            return frames.holding(torch.cat([call(clip[None], [len(clip)])[0, :length] for clip, length in clips]))
        with Unpadded(samples, torch.tensor(audio.lengths)) if sees_padding else nullcontext():
            rows = call(audio.to_rows(samples), audio.lengths)
        return frames.from_rows(rows)

    def project(self, frames: Frames) -> tuple[Frames, Frames]:
        """The hidden states and the normalised features, which not every family returns."""
        module = self.family.projection(self.model)
        if routes.feature_projection(self.family, self.model):
            hidden, features = both(module(frames.rows()))
            return frames.from_rows(hidden), frames.from_rows(features)
        norm = module._modules.get("layer_norm")
        features = frames.packed if norm is None else ops.layer_norm(frames.packed, norm)
        hidden = ops.activate(project(module.projection, features), dropout=self.draws(dropout_rate(module.dropout)))
        return frames.holding(hidden), frames.holding(features)

    def encode(self, frames: Frames) -> Frames:
        family, encoder = self.family, self.encoder
        if routes.encoder(family, self.model, asks_for(self.model, self.kwargs, "output_attentions")) and frames.width:
            with self.hiding_padding():
                rows = family.call_encoder(encoder, frames.rows(), frames.mask(), **self.kwargs)
            return frames.from_rows(rows)

        recording = asks_for(self.model, self.kwargs, "output_hidden_states")
        stream = self.embed(frames)
        rows, stream = self.through_rows(stream) if recording else (None, stream)
        for layer in family.after_layerdrop(encoder):
            stream, called = self.layer(layer, stream, call=recording and sharding.is_sharded(layer))
            if recording:
                inputs, (rows, stream) = (rows,), self.through_rows(stream)
                # The only hooks on a packed layer are transformers' recorders, which know what this release wants.
                for recorder in () if called else layer._forward_hooks.values():
                    recorder(layer, inputs, rows)
        return frames.holding(stream.norm(encoder.layer_norm) if family.is_pre_norm(encoder) else stream.total())

    def embed(self, frames: Frames) -> Stream:
        """What goes into the first layer."""
        encoder = self.encoder
        x = embed_positions(encoder.pos_conv_embed, frames.packed, frames.layout, residual=True)
        x = x if self.family.is_pre_norm(encoder) else ops.layer_norm(x, encoder.layer_norm)
        return Stream(ops.activate(x, dropout=self.draws(dropout_rate(encoder.dropout))))

    def layer(self, layer: Any, stream: Stream, *, call: bool = False) -> tuple[Stream, bool]:
        """The stream after `layer`, and whether that was called as a stock module, as `call` can ask."""
        family, frames = self.family, self.frames
        if not ((call or routes.layer(family, layer)) and frames.width):
            return layers.run(family, layer, stream, frames.layout, self.draws), False
        rows = frames.holding(stream.total()).rows()
        rows, table = family.call_layer(self.model, layer, rows, frames.mask(), stream.table, **self.kwargs)
        return Stream(frames.from_rows(rows).packed, table=table), True

    def through_rows(self, stream: Stream) -> tuple[Tensor, Stream]:
        """A hidden state, and the stream to go on with. As in stock, the loss has a gradient with respect to it."""
        rows = self.frames.holding(stream.total()).rows()
        return rows, Stream(self.frames.from_rows(rows).packed, table=stream.table) if rows.requires_grad else stream

    def hiding_padding(self) -> AbstractContextManager:
        """A stock encoder zeroes the padding once, which a stack of convolutions or a batch norm undoes."""
        children = getattr(self.encoder._modules.get("pos_conv_embed"), "_modules", {})
        if "layers" in children or children.get("batch_norm") is not None:
            return Unpadded(self.frames.width, torch.tensor(self.frames.layout.lengths))
        return nullcontext()


def both(projected: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """What a stock feature projection returned, as a pair."""
    return (projected, projected) if isinstance(projected, Tensor) else projected


def conv_geometry(model: Any) -> tuple[list[int], list[int]]:
    """Kernel sizes and strides. The modules outrank the config: people shorten a stride to get more frames."""
    stack = getattr(model.feature_extractor, "conv_layers", ())
    convs = [conv for layer in stack if isinstance(conv := layer._modules.get("conv"), torch.nn.Conv1d)]
    kernels, strides, _ = family_of(model).configured_convs(model)
    if len(convs) != len(kernels):
        return kernels, strides
    return [conv.kernel_size[0] for conv in convs], [conv.stride[0] for conv in convs]


def samples_per_output(model: Any) -> int:
    """The step from one frame of the model's output to the next, after any adapter."""
    config = model.config
    pooling = config.adapter_stride**config.num_adapter_layers if model._modules.get("adapter") else 1
    return math.prod(conv_geometry(model)[1]) * pooling


def start_graph(feature_encoder: Any, features: Tensor) -> Tensor:
    """Stock does this to the waveform: reentrant checkpointing gives no gradients unless its input needs them."""
    wanted = feature_encoder.training and getattr(feature_encoder, "_requires_grad", False)
    return features.requires_grad_() if wanted else features


def _adapt(adapter: Any, frames: Frames) -> Frames:
    rows = frames.rows() if frames.width else frames.packed.new_zeros(frames.layout.clips, 1, frames.packed.shape[1])
    with Unpadded(rows.shape[1], torch.tensor(frames.layout.lengths)) as unpadded:
        rows = adapter(rows)
    layout = Layout(unpadded.lengths(rows.shape[1]), frames.packed.device)
    return Frames(rows, layout, rows.shape[1] if frames.width else 0).from_rows(rows)


def asks_for(model: Any, kwargs: dict[str, Any], output: str) -> bool:
    """Whether the call or the config asks for `output`. Layer 0 can be asked for as `output_hidden_states=0`."""
    request = kwargs[output] if output in kwargs else getattr(model.__dict__.get("config"), output, None)
    return request is not None and request is not False
