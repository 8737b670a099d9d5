"""Running one encoder layer on packed frames, checkpointed and sharded as the model asks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from ..nn.encoder_layer import Dropouts, Stream, is_fully_fused, post_norm_layer, pre_norm_layer
from ..nn.recomputing import recomputed
from ..ops import Draws
from ..packing import Layout
from . import sharding
from .binding import bind, stand_in, stock_forward

_CALL_CHECKPOINTS = "__call__" in vars(GradientCheckpointingLayer)
"""Older releases of transformers checkpoint a layer's call, and newer ones its class's `forward`."""


def run(layer: Any, stream: Stream, layout: Layout, draws: Draws) -> Stream:
    sharded = sharding.is_sharded(layer)
    inner = sharding.unwrap(layer) if sharded else layer
    step = pre_norm_layer if isinstance(inner, stock.Wav2Vec2EncoderLayerStableLayerNorm) else post_norm_layer
    dropouts = Dropouts.of(inner, draws)
    if sharded:
        # The weights exist only during a call of the module, so it is called, and its `forward` takes the step.
        bind(inner, _FORWARD)
        return Stream(layer(stream.total(), w2v2_step=lambda x: step(inner, Stream(x), layout, dropouts).total()))
    if not _is_checkpointed(layer):
        return step(layer, stream, layout, dropouts)
    x, update, dropout = stream

    # Reentrant checkpointing sees only the tensors that are arguments and results by themselves.
    def unpacked(x: Tensor, update: Tensor | None) -> tuple:
        return tuple(step(layer, Stream(x, update, dropout), layout, dropouts))

    return Stream(*_checkpointing(layer)(unpacked, x, update))


def _is_checkpointed(layer: Any) -> bool:
    return layer.training and layer.gradient_checkpointing and torch.is_grad_enabled()


def _checkpointing(layer: Any) -> Callable:
    """The model's own function, unless that is PyTorch's with no options and our lighter one does the same."""
    theirs = layer._gradient_checkpointing_func
    ordinary = isinstance(theirs, partial) and theirs.func is checkpoint and theirs.keywords.keys() <= {"use_reentrant"}
    return recomputed if ordinary and is_fully_fused(layer) else theirs


def _forward(self: Any, hidden_states: Tensor, *args: Any, w2v2_step: Callable | None = None, **kwargs: Any) -> Any:
    if w2v2_step is None:
        return stock_forward(self)(hidden_states, *args, **kwargs)
    if _is_checkpointed(self) and not _CALL_CHECKPOINTS:
        return self._gradient_checkpointing_func(w2v2_step, hidden_states)
    return w2v2_step(hidden_states)


_FORWARD = stand_in(stock.Wav2Vec2EncoderLayer, _forward, whole=False)
