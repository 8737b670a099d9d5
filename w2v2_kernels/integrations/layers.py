"""Running one encoder layer on packed frames, checkpointed and sharded as the model asks."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..nn.encoder_layer import Dropouts, Stream, is_fully_fused, post_norm_layer, pre_norm_layer
from ..nn.recomputing import recomputed
from ..ops import Draws
from ..packing import Layout
from . import sharding
from .binding import bind, stand_in, stock_forward
from .families import Family

_CALL_CHECKPOINTS = "__call__" in vars(GradientCheckpointingLayer)
"""Older releases of transformers checkpoint a layer's call, and newer ones its class's `forward`."""


def run(family: Family, layer: Any, stream: Stream, layout: Layout, draws: Draws) -> Stream:
    sharded = sharding.is_sharded(layer)
    inner = sharding.unwrap(layer) if sharded else layer
    step: Callable[..., Stream] = pre_norm_layer if family.is_pre_norm(inner) else post_norm_layer
    dropouts = Dropouts.of(inner, draws)
    if not (sharded or _is_checkpointed(layer)):
        return step(layer, stream, layout, dropouts)

    # The closures must not hold the stream's tensors, which a checkpoint may offload.
    dropout, runs = stream.dropout, count()
    checkpointing = None if sharded else _checkpointing(layer)

    # Reentrant checkpointing sees only the tensors that are arguments and results by themselves.
    def unpacked(x: Tensor, update: Tensor | None, table: Tensor | None) -> tuple:
        arguments = inner, Stream(x, update, dropout, table), layout, dropouts
        if checkpointing is recomputed and step is pre_norm_layer:
            return tuple(pre_norm_layer(*arguments, unread=next(runs) > 0))
        return tuple(step(*arguments))

    def whole(x: Tensor, table: Tensor | None) -> tuple:
        out = Stream(*unpacked(x, None, table))
        return out.total(), out.table

    if checkpointing:
        return Stream(*checkpointing(unpacked, stream.x, stream.update, stream.table))
    # The weights exist only during a call of the module, so it is called, and its `forward` takes the step.
    cls: Any = sharding.own_class(inner)
    bind(inner, _stand_in(cls))
    x, table = layer(stream.total(), stream.table, w2v2_step=whole)
    return Stream(x, table=table)


def _is_checkpointed(layer: Any) -> bool:
    return layer.training and getattr(layer, "gradient_checkpointing", False) and torch.is_grad_enabled()


def _checkpointing(layer: Any) -> Callable:
    """The model's own function, unless that is PyTorch's with no options and our lighter one does the same."""
    theirs = layer._gradient_checkpointing_func
    ordinary = isinstance(theirs, partial) and theirs.func is checkpoint and theirs.keywords.keys() <= {"use_reentrant"}
    return recomputed if ordinary and is_fully_fused(layer) else theirs


def _forward(self: Any, hidden_states: Tensor, *args: Any, w2v2_step: Callable | None = None, **kwargs: Any) -> Any:
    if w2v2_step is None:
        return stock_forward(self)(hidden_states, *args, **kwargs)
    if _is_checkpointed(self) and not _CALL_CHECKPOINTS:
        return self._gradient_checkpointing_func(w2v2_step, hidden_states, *args)
    return w2v2_step(hidden_states, *args)


@cache
def _stand_in(cls: Any) -> Callable:
    return stand_in(cls, _forward, whole=False)
