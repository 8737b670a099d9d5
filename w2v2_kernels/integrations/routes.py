"""What keeps a stage of `Wav2Vec2Model` off the packed route. Each function gives the reason, or None.

The forward pass and `explain` both ask here, on every call, because hooks and wrappers come and go without notice.
"""

from typing import Any

from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from ..nn import Attention, FeatureEncoder, PositionalConv
from ..nn.feature_encoder import ConvLayer
from ..nn.fusing import FUSED, obstacle
from . import sharding
from .binding import foreign_forward

ATTENTIONS = "output_attentions needs the whole matrix of scores"

_CLASSES = {
    "feature_extractor": [stock.Wav2Vec2FeatureEncoder, FeatureEncoder],
    "conv_layers": [
        stock.Wav2Vec2GroupNormConvLayer,
        stock.Wav2Vec2LayerNormConvLayer,
        stock.Wav2Vec2NoLayerNormConvLayer,
        ConvLayer,
    ],
    "feature_projection": [stock.Wav2Vec2FeatureProjection],
    "encoder": [stock.Wav2Vec2Encoder, stock.Wav2Vec2EncoderStableLayerNorm],
    "pos_conv_embed": [stock.Wav2Vec2PositionalConvEmbedding, PositionalConv],
    "layers": [stock.Wav2Vec2EncoderLayer, stock.Wav2Vec2EncoderLayerStableLayerNorm],
    "attention": [stock.Wav2Vec2Attention, Attention],
    "feed_forward": [stock.Wav2Vec2FeedForward],
    "adapter_layer": [stock.Wav2Vec2AttnAdapterLayer],
}
_STOCK = FUSED | {name: tuple(cls.forward for cls in classes) for name, classes in _CLASSES.items()}


def feature_encoder(model: Any) -> str | None:
    return obstacle({"feature_extractor": model.feature_extractor}, _STOCK)


def is_checkpointed(feature_encoder: Any) -> bool:
    trains = feature_encoder.training and getattr(feature_encoder, "_requires_grad", False)
    return trains and any(getattr(module, "gradient_checkpointing", False) for module in feature_encoder.modules())


def feature_projection(model: Any) -> str | None:
    return obstacle({"feature_projection": model.feature_projection}, _STOCK)


def encoder(model: Any, output_attentions: bool) -> str | None:
    """For the encoder as a whole. Each of its layers is asked about separately."""
    return ATTENTIONS if output_attentions else obstacle({"encoder": model.encoder}, _STOCK, skip="layers")


def layer(module: Any) -> str | None:
    if not sharding.is_sharded(module):
        return obstacle({"layers": module}, _STOCK)
    inner = sharding.unwrap(module)
    if sharding.own_class(inner).forward not in _STOCK["layers"] or foreign_forward(inner):
        return "a sharded layer has a forward of its own"
    return "a sharded layer has a hook" if sharding.has_users_hook(module) else children(inner)


def children(module: Any) -> str | None:
    """For a module that is swapped by itself, whose own hooks have run by then."""
    return obstacle(module._modules, _STOCK)
