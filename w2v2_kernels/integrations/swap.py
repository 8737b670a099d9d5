"""`apply` and `revert`: swapping one model's modules, in place."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from . import base_model, heads, parts
from .binding import bind, foreign_forward, stand_in, unbind
from .options import GroupNorm, Options

Model = TypeVar("Model", bound=nn.Module)
Forwards = dict[type[nn.Module], Callable]


def _stand_ins(forwards: Forwards, *, whole: bool = False) -> Forwards:
    return {cls: stand_in(cls, forward, whole=whole) for cls, forward in forwards.items()}


WHOLE = _stand_ins(
    {
        stock.Wav2Vec2Model: base_model.forward,
        stock.Wav2Vec2ForCTC: heads.ctc,
        stock.Wav2Vec2ForSequenceClassification: heads.sequence_classification,
        stock.Wav2Vec2ForAudioFrameClassification: heads.frame_classification,
        stock.Wav2Vec2ForXVector: heads.x_vector,
        stock.Wav2Vec2ForPreTraining: heads.pre_training,
    },
    whole=True,
)
PARTS = {
    "feature_encoder": _stand_ins({stock.Wav2Vec2FeatureEncoder: parts.feature_encoder}),
    "positional_conv": _stand_ins({stock.Wav2Vec2PositionalConvEmbedding: parts.positional_conv}),
    "attention": _stand_ins(
        {
            stock.Wav2Vec2Attention: parts.attention,
            stock.Wav2Vec2Encoder: parts.encoder,
            stock.Wav2Vec2EncoderStableLayerNorm: parts.encoder,
        }
    ),
}


def apply(model: Model, parts: str | Iterable[str] | None = None, *, group_norm: GroupNorm = "clip") -> Model:
    """Swap our kernels into a transformers Wav2Vec2 model, in place, and return it. A later call replaces this one.

    The model keeps its class, its Parameters and its state dict. With an attention mask, each row of its output is
    then what the stock model gives for that clip alone.

    Args:
        parts: Swap only these of "feature_encoder", "positional_conv" and "attention". The batch then stays padded,
            and the result is stock's batched one.
        group_norm: "padded" takes the first layer's statistics over each whole row, as stock does in a batch.
    """
    options = Options(parts is None, group_norm)
    forwards = WHOLE
    if parts is not None:
        names = [parts] if isinstance(parts, str) else list(parts)
        if unknown := [name for name in names if name not in PARTS]:
            raise ValueError(f"parts must be among {list(PARTS)}, not {unknown}")
        forwards = {cls: forward for name in names for cls, forward in PARTS[name].items()}
    for base in base_models(model):
        if options.whole and (type(base).forward is not stock.Wav2Vec2Model.forward or foreign_forward(base)):
            raise TypeError(
                f"this {type(base).__name__} has a forward of its own, which packing would bypass. "
                "Swap `parts` only or, if accelerate has wrapped it, call `apply` before `prepare`"
            )
    revert(model)
    for module in model.modules():
        for cls, forward in forwards.items():
            # A head with a `forward` of its own keeps it.
            if isinstance(module, cls) and type(module).forward is cls.forward:
                bind(module, forward)
        if isinstance(module, tuple(WHOLE)):
            options.set_on(module)
    return model


def revert(model: Model) -> Model:
    """Make `model` stock again, whether `apply` or `use_kernels=True` swapped it, and return it."""
    for module in model.modules():
        unbind(module)
        if isinstance(module, tuple(WHOLE)):
            Options(whole=False).set_on(module)
    return model


def base_models(model: nn.Module) -> list[Any]:
    """Every `Wav2Vec2Model` in `model`, which must hold one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [module for module in modules if isinstance(module, stock.Wav2Vec2Model)]:
        return found
    raise TypeError(f"{type(model).__name__} is not a transformers Wav2Vec2 model, and holds none")
