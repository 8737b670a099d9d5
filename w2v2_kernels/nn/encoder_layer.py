"""A transformer layer on packed frames, pre-norm or post-norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..packing import Layout
from .attention import self_attention
from .fusing import project

CPU_ROWS = 1024
"""Frames per pass through the feed-forward block on a CPU, where a larger buffer is paged in anew on every call."""


class Stream(NamedTuple):
    """The residual stream, `x + update`. The sum is left to the next norm, which reads both anyway."""

    x: Tensor
    update: Tensor | None = None

    def total(self) -> Tensor:
        return self.x if self.update is None else self.x + self.update

    def and_norm(self, norm: ops.Norm) -> tuple[Tensor, Tensor]:
        """The sum and its norm."""
        if self.update is None:
            return self.x, ops.layer_norm(self.x, norm)
        return ops.add_layer_norm(self.x, norm, self.update)


def post_norm_layer(layer: Any, stream: Stream, layout: Layout) -> Stream:
    x = stream.total()
    x = ops.layer_norm(self_attention(layer.attention, x, layout), layer.layer_norm, x)
    return Stream(ops.layer_norm(_feed_forward(layer.feed_forward, x), layer.final_layer_norm, x))


def pre_norm_layer(layer: Any, stream: Stream, layout: Layout) -> Stream:
    x, normed = stream.and_norm(layer.layer_norm)
    x, normed = Stream(x, self_attention(layer.attention, normed, layout)).and_norm(layer.final_layer_norm)
    stream = Stream(x, _feed_forward(layer.feed_forward, normed))
    if (adapter := layer.adapter_layer) is None:
        return stream
    x, normed = stream.and_norm(adapter.norm)
    return Stream(x, project(adapter.linear_2, project(adapter.linear_1, normed, adapter.act_fn)))


def _feed_forward(block: Any, x: Tensor) -> Tensor:
    if x.is_cpu and x.shape[0] > 2 * CPU_ROWS:
        return torch.cat([_feed_forward(block, rows) for rows in x.split(CPU_ROWS)])
    return project(block.output_dense, project(block.intermediate_dense, x, block.intermediate_act_fn))
