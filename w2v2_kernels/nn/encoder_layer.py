"""A transformer layer on packed frames, pre-norm or post-norm."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import ops
from ..ops.backend import autocast_dtype
from ..packing import Layout
from . import relative_bias
from .attention import self_attention
from .fusing import activation_of, dropout_rate, is_gelu, is_linear, norm_of, project, weight_and_bias


class Stream(NamedTuple):
    """The residual stream, `x + dropout(update)`. The sum is left to the next norm, which reads both anyway.

    WavLM's first layer also hands on the `table` of its relative bias.
    """

    x: Tensor
    update: Tensor | None = None
    dropout: ops.Dropout | None = None
    table: Tensor | None = None

    def total(self) -> Tensor:
        return self.x if self.update is None else self.x + ops.activate(self.update, dropout=self.dropout)

    def norm(self, norm: Any) -> Tensor:
        return ops.layer_norm(self.x, norm_of(norm), self.update, dropout=self.dropout)

    def and_norm(self, norm: Any) -> tuple[Tensor, Tensor]:
        """The sum, and its norm for a linear layer: under autocast, already in the dtype that it multiplies in."""
        norm, dtype = norm_of(norm), autocast_dtype(self.x)
        if self.update is None:
            return self.x, ops.layer_norm(self.x, norm, dtype=dtype)
        return ops.add_layer_norm(self.x, norm, self.update, dropout=self.dropout, dtype=dtype)


class Dropouts(NamedTuple):
    """One layer's dropouts. They are drawn before it runs, so that a checkpoint's second run has the same."""

    weights: ops.Dropout | None
    attended: ops.Dropout | None
    activations: ops.Dropout | None
    output: ops.Dropout | None

    @classmethod
    def of(cls, layer: Any, draws: ops.Draws) -> "Dropouts":
        children = layer._modules
        attention, block = children["attention"], children["feed_forward"]._modules
        attended, activations, output = children["dropout"], block["intermediate_dropout"], block["output_dropout"]
        if not (attention.training or attended.training or activations.training or output.training):
            return NO_DROPOUTS
        rates = attention.dropout if attention.training else 0, *map(dropout_rate, (attended, activations, output))
        return cls(*map(draws, rates))


NO_DROPOUTS = Dropouts(None, None, None, None)


def is_fully_fused(layer: Any) -> bool:
    """Whether our ops are all that the layer runs. LoRA or a parametrisation may draw random numbers."""
    children = layer._modules
    block = children["feed_forward"]
    parts = *children["attention"]._modules.values(), children["layer_norm"], children["final_layer_norm"]
    parts += block._modules["intermediate_dense"], block._modules["output_dense"]
    if (adapter := children.get("adapter_layer")) is not None:
        parts += tuple(adapter._modules.values())
    return is_gelu(activation_of(block, "intermediate_act_fn")) and all(
        type(part) in (nn.Linear, nn.LayerNorm, nn.ReLU, nn.Embedding, nn.MultiheadAttention) for part in parts
    )


def post_norm_layer(layer: Any, stream: Stream, layout: Layout, dropouts: Dropouts) -> Stream:
    children, x = layer._modules, stream.total()
    update, table = _attend(children["attention"], x, layout, dropouts.weights, stream.table)
    x = Stream(x, update, dropouts.attended).norm(children["layer_norm"])
    update = _feed_forward(children["feed_forward"], x, dropouts.activations)
    return Stream(Stream(x, update, dropouts.output).norm(children["final_layer_norm"]), table=table)


def pre_norm_layer(layer: Any, stream: Stream, layout: Layout, dropouts: Dropouts, *, unread: bool = False) -> Stream:
    """With `unread` the call is only for what the backward pass saves, and the result may hold anything."""
    children = layer._modules
    adapter = children.get("adapter_layer")
    x, normed = stream.and_norm(children["layer_norm"])
    update, table = _attend(children["attention"], normed, layout, dropouts.weights, stream.table)
    x, normed = Stream(x, update, dropouts.attended).and_norm(children["final_layer_norm"])
    update = _feed_forward(children["feed_forward"], normed, dropouts.activations, unread and adapter is None)
    stream = Stream(x, update, dropouts.output, table)
    if adapter is None:
        return stream
    x, normed = stream.and_norm(adapter.norm)
    return Stream(x, project(adapter.linear_2, project(adapter.linear_1, normed, adapter.act_fn)), table=table)


def _attend(
    attention: Any, x: Tensor, layout: Layout, dropout: ops.Dropout | None, table: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    table = relative_bias.own_table(attention) if table is None else table
    return self_attention(attention, x, layout, dropout, table), table


def _feed_forward(block: Any, x: Tensor, dropout: ops.Dropout | None, unread: bool = False) -> Tensor:
    first, second = block._modules["intermediate_dense"], block._modules["output_dense"]
    activation = activation_of(block, "intermediate_act_fn")
    if is_linear(first) and is_linear(second) and is_gelu(activation):
        weights, biases = zip(weight_and_bias(first), weight_and_bias(second), strict=True)
        return ops.feed_forward(x, weights, biases, dropout=dropout, unread=unread)
    return project(second, ops.activate(project(first, x, activation), dropout=dropout))
