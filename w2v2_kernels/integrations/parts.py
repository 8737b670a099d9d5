"""The `forward` of each module that can be swapped alone. These see padded rows, and give stock's batched result."""

from typing import Any

from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .. import ops
from ..nn import relative_bias
from ..nn.attention import Attention, attend_rows, key_layout, reads_weights, self_attention
from ..nn.conv_stack import encode_rows, read_convs
from ..nn.positional_conv import embed_rows
from ..nn.unpadded import is_exporting
from ..packing import Layout
from . import routes
from .binding import stock_forward
from .families import MODEL_TYPES
from .stages import asks_for, start_graph


def feature_encoder(self: Any, input_values: Tensor) -> Tensor:
    if routes.children(self):
        return stock_forward(self)(input_values)
    convs = read_convs(self.conv_layers)
    return start_graph(self, encode_rows(convs, input_values, checkpoint=routes.is_checkpointed(self)).mT)


def positional_conv(self: Any, hidden_states: Tensor) -> Tensor:
    return stock_forward(self)(hidden_states) if routes.children(self) else embed_rows(self, hidden_states)


def encoder(self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    """Read the mask once for all layers. Stock hands keyword arguments down to each attention module."""
    if not attention_obstacle(self, asks_for(self, kwargs, "output_attentions")):
        clips, width = hidden_states.shape[:2]
        kwargs["w2v2_layout"] = key_layout(clips, width, attention_mask, hidden_states.device)
    return stock_forward(self)(hidden_states, attention_mask, **kwargs)


def attention_obstacle(encoder: Any, output_attentions: bool) -> str | None:
    """WavLM's layers share a bias, so one that has to stay stock keeps them all so."""
    if output_attentions:
        return routes.ATTENTIONS
    modules = (layer._modules.get("attention") for layer in encoder.layers)
    return next(filter(None, (routes.children(one) for one in modules if one and reads_weights(one))), None)


def attention(self: Any, hidden_states: Tensor, *args: Any, w2v2_layout: Layout | None = None, **kwargs: Any) -> Any:
    if w2v2_layout is None:
        return stock_forward(self)(hidden_states, *args, **kwargs)
    if not reads_weights(self):
        return Attention.forward(self, hidden_states, attention_mask=w2v2_layout)
    # What WavLM's layers hand on as `position_bias` is then the table.
    table = relative_bias.own_table(self) if kwargs["position_bias"] is None else kwargs["position_bias"]
    dropout = ops.Draws(hidden_states.device)(self.dropout if self.training else 0)
    out = self_attention(self, hidden_states.flatten(0, 1), w2v2_layout, dropout, table)
    return out.unflatten(0, hidden_states.shape[:2]), None, table


def mask_interface(*, config: Any, **kwargs: Any) -> Layout | Tensor | None:
    """For `attn_implementation`. Another model inside the same one, such as a text decoder, gets SDPA."""
    if config.model_type not in MODEL_TYPES or is_exporting():
        return sdpa_mask(config=config, **kwargs)
    return key_layout(kwargs["batch_size"], kwargs["kv_length"], kwargs["attention_mask"], kwargs["device"])


def attention_interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Layout | Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """For `attn_implementation`. Operands are `[clips, heads, frames, head_size]`."""
    if not isinstance(attention_mask, Layout):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    weights = bool(kwargs.get("output_attentions") or module.config.output_attentions)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attend_rows(query, key, value, attention_mask, kwargs["scaling"], kwargs["dropout"], weights)
