"""The models that we swap. A family says where its parts are, and how to call them when they have to stay stock.

What differs inside a part, such as data2vec's stack of positional convolutions or WavLM's gate, shows in its children,
and the layers in `nn` go by those.
"""

from collections.abc import Iterable
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.masking_utils import create_bidirectional_mask

from .. import nn as ours
from ..nn import relative_bias
from ..nn.feature_encoder import ConvLayer
from ..nn.fusing import FUSED, Forwards
from .options import Options

_OURS: dict[str, list[type[nn.Module]]] = {
    "feature_extractor": [ours.FeatureEncoder],
    "conv_layers": [ConvLayer],
    "pos_conv_embed": [ours.PositionalConv],
    "attention": [ours.Attention],
}


class Family:
    """A model that is laid out as Wav2Vec2 is. `module` defines its classes, whose names start with `prefix`."""

    slots = (
        ("feature_extractor", "FeatureEncoder"),
        ("conv_layers", "GroupNormConvLayer LayerNormConvLayer NoLayerNormConvLayer ConvLayer"),
        ("feature_projection", "FeatureProjection"),
        ("encoder", "Encoder EncoderStableLayerNorm"),
        ("pos_conv_embed", "PositionalConvEmbedding"),
        ("layers", "EncoderLayer EncoderLayerStableLayerNorm PositionalConvLayer"),
        ("attention", "Attention"),
        ("feed_forward", "FeedForward"),
        ("adapter_layer", "AttnAdapterLayer"),
    )
    """For each attribute, the classes whose work we know."""
    model = "Model"
    kept_layers = 0
    """How many of the first layers layerdrop spares."""

    def __init__(self, module: str, prefix: str, *, returns_features: bool = True) -> None:
        self.module, self.prefix, self.returns_features = module, prefix, returns_features

    @cache  # noqa: B019  Families live as long as the process.
    def classes(self, names: str) -> tuple[type[nn.Module], ...]:
        """Those of `names`, which spaces separate, that this family has."""
        defined = vars(import_module(self.module))
        return tuple(defined[self.prefix + name] for name in names.split() if self.prefix + name in defined)

    @cached_property
    def known(self) -> Forwards:
        """For `obstacle`."""
        known = dict(FUSED)
        for slot, names in self.slots:
            classes = *self.classes(names), *_OURS.get(slot, ())
            known[slot] = known.get(slot, ()) + tuple(cls.forward for cls in classes)
        return known

    def projection(self, model: Any) -> Any:
        return model.feature_projection

    def encoder(self, model: Any) -> Any:
        """What has the positional convolution and the layers."""
        return model.encoder

    def configured_convs(self, model: Any) -> tuple[list[int], list[int], int]:
        """The feature encoder's kernel sizes and strides, and its last width."""
        return model.config.conv_kernel, model.config.conv_stride, model.config.conv_dim[-1]

    def has_group_norm(self, model: Any) -> bool:
        return getattr(model.config, "feat_extract_norm", None) == "group"

    def norm_sees_padding(self, model: Any) -> bool:
        """Whether stock's batched numbers were asked for, and differ from each clip's own."""
        return Options.of(model).group_norm == "padded" and self.has_group_norm(model)

    def is_pre_norm(self, encoder_or_layer: Any) -> bool:
        return isinstance(encoder_or_layer, self.classes("EncoderStableLayerNorm EncoderLayerStableLayerNorm"))

    def after_layerdrop(self, encoder: Any) -> Iterable[Any]:
        """The layers to run, by stock's rule. Ranks that share the weights must all run every layer."""
        rate, layers = encoder.config.layerdrop, encoder.layers
        if not encoder.training or rate == 0 or is_fsdp_managed_module(encoder) or is_deepspeed_zero3_enabled():
            return layers
        return [one for at, one in enumerate(layers) if at < self.kept_layers or torch.rand([], device="cpu") >= rate]

    def call_feature_encoder(self, module: Any, rows: Tensor, lengths: Tensor | None) -> Tensor:
        """`[clips, samples]` to `[clips, frames, channels]`."""
        return module(rows).transpose(1, 2)

    def call_encoder(self, encoder: Any, rows: Tensor, real: Tensor | None, **kwargs: Any) -> Tensor:
        """`real` is `[clips, frames]`, true on each clip's own."""
        return encoder(rows, attention_mask=real, **kwargs)[0]

    def call_layer(
        self, model: Any, layer: Any, rows: Tensor, real: Tensor | None, table: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`table` is that of the relative bias, which the first layer hands to the others."""
        mask = create_bidirectional_mask(config=model.config, inputs_embeds=rows, attention_mask=real)
        return layer(rows, attention_mask=mask, **kwargs), None


class WavLM(Family):
    kept_layers = 1

    def call_layer(
        self, model: Any, layer: Any, rows: Tensor, real: Tensor | None, table: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        clips = len(rows)
        bias = None if table is None else relative_bias.spread(table, rows).repeat(clips, 1, 1)
        rows, bias = layer(rows, attention_mask=real, position_bias=bias, **kwargs)
        return rows, relative_bias.gathered(bias[: len(bias) // clips]).to(rows.device) if table is None else table


class Torchaudio(Family):
    """It is imported only once a model of its own has turned up."""

    slots = (
        ("feature_extractor", "FeatureExtractor"),
        ("conv_layers", "ConvLayerBlock"),
        ("layer_norm", "LayerNorm"),
        ("feature_projection", "FeatureProjection"),
        ("encoder", "Transformer"),
        ("pos_conv_embed", "ConvolutionalPositionalEmbedding"),
        ("layers", "EncoderLayer"),
        ("attention", "SelfAttention WavLMSelfAttention MultiheadAttention"),
        ("feed_forward", "FeedForward"),
    )
    model = "Wav2Vec2Model"

    @cache  # noqa: B019
    def classes(self, names: str) -> tuple[type[nn.Module], ...]:
        package = import_module(self.module)
        # Its WavLM keeps the projections in a `MultiheadAttention`, which it never calls.
        defined = vars(package.components) | vars(package.model) | {"MultiheadAttention": nn.MultiheadAttention}
        return tuple(defined[name] for name in names.split() if name in defined)

    def projection(self, model: Any) -> Any:
        return model.encoder.feature_projection

    def encoder(self, model: Any) -> Any:
        return model.encoder.transformer

    def configured_convs(self, model: Any) -> tuple[list[int], list[int], int]:
        layers = model.feature_extractor.conv_layers
        return [one.kernel_size for one in layers], [one.stride for one in layers], layers[-1].conv.out_channels

    def has_group_norm(self, model: Any) -> bool:
        return not isinstance(model.feature_extractor.conv_layers[0].layer_norm, nn.LayerNorm)

    def is_pre_norm(self, encoder_or_layer: Any) -> bool:
        """An encoder's flag is about its own norm, which comes first if the layers' come last."""
        return encoder_or_layer.layer_norm_first != hasattr(encoder_or_layer, "layers")

    def after_layerdrop(self, encoder: Any) -> Iterable[Any]:
        return [one for one in encoder.layers if not encoder.training or torch.rand(1).item() > encoder.layer_drop]

    def call_feature_encoder(self, module: Any, rows: Tensor, lengths: Tensor | None) -> Tensor:
        return module(rows, lengths)[0]

    def call_encoder(self, encoder: Any, rows: Tensor, real: Tensor | None, **kwargs: Any) -> Tensor:
        return encoder(rows, attention_mask=self.encoder_mask(encoder, real, rows))

    def call_layer(
        self, model: Any, layer: Any, rows: Tensor, real: Tensor | None, table: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if not hasattr(layer.attention, "rel_attn_embed"):
            return layer(rows, self.additive(real, rows))[0], None
        # If layerdrop took the first layer there is no bias, and stock would then ignore the padding too.
        dropped = table is None and layer.attention.rel_attn_embed is None
        given = rows.new_zeros(layer.attention.num_heads, 1) if dropped else table
        bias = None if given is None else relative_bias.spread(given, rows).repeat(len(rows), 1, 1, 1)
        rows, bias = layer(rows, position_bias=bias, key_padding_mask=None if real is None else ~real)
        return rows, relative_bias.gathered(bias[0]) if given is None else table

    def encoder_mask(self, encoder: Any, real: Tensor | None, rows: Tensor) -> Tensor | None:
        if real is not None and hasattr(encoder.layers[0].attention, "rel_attn_embed"):
            raise ValueError("torchaudio's WavLM takes no padding when its encoder is hooked or is being exported")
        return self.additive(real, rows)

    @staticmethod
    def additive(real: Tensor | None, rows: Tensor) -> Tensor | None:
        """Stock hides padding with -10,000, which the scores of real checkpoints exceed."""
        if real is None:
            return None
        hidden = torch.zeros_like(real, dtype=rows.dtype).masked_fill(~real, torch.finfo(rows.dtype).min)
        return hidden[:, None, None].expand(-1, 1, rows.shape[1], -1)


_MODELS = "transformers.models."
TRANSFORMERS = {
    "wav2vec2": Family(_MODELS + "wav2vec2.modeling_wav2vec2", "Wav2Vec2"),
    "hubert": Family(_MODELS + "hubert.modeling_hubert", "Hubert", returns_features=False),
    "unispeech": Family(_MODELS + "unispeech.modeling_unispeech", "UniSpeech"),
    "unispeech-sat": Family(_MODELS + "unispeech_sat.modeling_unispeech_sat", "UniSpeechSat"),
    "data2vec-audio": Family(_MODELS + "data2vec.modeling_data2vec_audio", "Data2VecAudio"),
    "wavlm": WavLM(_MODELS + "wavlm.modeling_wavlm", "WavLM"),
}
TORCHAUDIO = Torchaudio("torchaudio.models.wav2vec2", "")


def every(names: str) -> tuple[type[nn.Module], ...]:
    """The classes of these names in all of transformers' families."""
    return tuple(cls for family in TRANSFORMERS.values() for cls in family.classes(names))


MODEL_TYPES = tuple(TRANSFORMERS)
CTC_MODELS = every("ForCTC")


def family_of(module: nn.Module) -> Any:
    """Of a model or a part, by where its class, or one that it derives from, is defined. None for any other module."""
    return next(filter(None, (_defined_in(cls.__module__) for cls in type(module).__mro__)), None)


@cache
def _defined_in(name: str) -> Family | None:
    return next((family for family in (*TRANSFORMERS.values(), TORCHAUDIO) if name.startswith(family.module)), None)


def is_base_model(module: nn.Module) -> bool:
    return (family := family_of(module)) is not None and isinstance(module, family.classes(family.model))


def base_of(head: Any) -> Any:
    """A head's base model, which may be inside a wrapper."""
    return next(filter(is_base_model, head.base_model.modules()), head.base_model)
