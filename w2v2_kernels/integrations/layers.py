"""Running one encoder layer on packed frames, checkpointed and sharded as the model asks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from ..nn.encoder_layer import Dropouts, Stream, post_norm_layer, pre_norm_layer
from ..ops import Draws
from ..packing import Layout
from . import sharding
from .binding import bind, stand_in, stock_forward

_CALL_CHECKPOINTS = "__call__" in vars(GradientCheckpointingLayer)
"""Older releases of transformers checkpoint a layer's call, and newer ones its class's `forward`."""


def run(layer: Any, stream: Stream, layout: Layout, draws: Draws) -> Stream:
    inner = sharding.unwrap(layer)
    pre_norm = isinstance(inner, stock.Wav2Vec2EncoderLayerStableLayerNorm)
    dropouts = Dropouts.of(inner, draws)
    step = partial(pre_norm_layer if pre_norm else post_norm_layer, inner, layout=layout, dropouts=dropouts)
    if sharding.is_sharded(layer):
        # The weights exist only during a call of the module, so it is called, and its `forward` takes the step.
        bind(inner, _FORWARD)
        return Stream(layer(stream.total(), w2v2_step=step))
    if not _is_checkpointed(inner):
        return step(stream)
    # Reentrant checkpointing sees only the tensors that are arguments and results by themselves.
    x, update, dropout = stream
    return Stream(*inner._gradient_checkpointing_func(lambda x, y: tuple(step(Stream(x, y, dropout))), x, update))


def _is_checkpointed(layer: Any) -> bool:
    return layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()


def _forward(self: Any, hidden_states: Tensor, *args: Any, w2v2_step: Callable | None = None, **kwargs: Any) -> Any:
    if w2v2_step is None:
        return stock_forward(self)(hidden_states, *args, **kwargs)

    def step(x: Tensor) -> Tensor:
        return w2v2_step(Stream(x)).total()

    if _is_checkpointed(self) and not _CALL_CHECKPOINTS:
        return self._gradient_checkpointing_func(step, hidden_states)
    return step(hidden_states)


_FORWARD = stand_in(stock.Wav2Vec2EncoderLayer, _forward, whole=False)
