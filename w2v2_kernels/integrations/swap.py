"""`apply` and `revert`: swapping one model's modules, in place."""

from collections.abc import Callable, Iterable
from functools import cache
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from . import base_model, graphs, heads, parts, torchaudio
from .binding import bind, foreign_forward, stand_in, unbind
from .families import TORCHAUDIO, TRANSFORMERS, every, family_of, is_base_model
from .options import GroupNorm, Options

Model = TypeVar("Model", bound=nn.Module)
Forwards = dict[type[nn.Module], Callable]


def _stand_ins(
    classes: Iterable[type[nn.Module]], ours: Callable, *, whole: bool = False, exports: bool = False
) -> Forwards:
    return {cls: stand_in(cls, ours, whole=whole, exports=exports) for cls in classes}


WHOLE = {
    **_stand_ins(every("Model"), base_model.forward, whole=True, exports=True),
    **_stand_ins(every("ForCTC"), heads.ctc, whole=True, exports=True),
    **_stand_ins(every("ForSequenceClassification"), heads.sequence_classification, whole=True, exports=True),
    **_stand_ins(every("ForAudioFrameClassification"), heads.frame_classification, whole=True, exports=True),
    **_stand_ins(every("ForXVector"), heads.x_vector, whole=True),
    # UniSpeech's heads of this name compute no loss.
    **_stand_ins(TRANSFORMERS["wav2vec2"].classes("ForPreTraining"), heads.pre_training, whole=True),
}
PARTS = {
    "feature_encoder": _stand_ins(every("FeatureEncoder"), parts.feature_encoder),
    "positional_conv": _stand_ins(every("PositionalConvEmbedding"), parts.positional_conv),
    "attention": _stand_ins(every("Attention"), parts.attention)
    | _stand_ins(every("Encoder EncoderStableLayerNorm"), parts.encoder),
}


@cache
def _torchaudio() -> Forwards:
    return _stand_ins(TORCHAUDIO.classes(TORCHAUDIO.model), torchaudio.forward, whole=True, exports=True)


def apply(
    model: Model, parts: str | Iterable[str] | None = None, *, group_norm: GroupNorm = "clip", cuda_graphs: bool = False
) -> Model:
    """Swap our kernels into every model of the Wav2Vec2 family inside `model`, in place, and return it.

    The model keeps its class, its Parameters and its state dict. With an attention mask, each row of its output is
    then what the stock model gives for that clip alone. A later call replaces this one.

    Args:
        parts: Swap only these of "feature_encoder", "positional_conv" and "attention". The batch then stays padded,
            and the result is stock's batched one.
        group_norm: "padded" takes the first layer's statistics over each whole row, as stock does in a batch.
        cuda_graphs: Replay small batches from CUDA graphs, in eval mode and without gradients. That cuts latency.
    """
    options = Options(parts is None, group_norm)
    forwards = WHOLE
    if parts is not None:
        if cuda_graphs:
            raise ValueError("cuda_graphs needs the whole model: leave `parts` out")
        names = [parts] if isinstance(parts, str) else list(parts)
        if unknown := [name for name in names if name not in PARTS]:
            raise ValueError(f"parts must be among {list(PARTS)}, not {unknown}")
        forwards = {cls: forward for name in names for cls, forward in PARTS[name].items()}
    for base in base_models(model):
        family = family_of(base)
        if family is TORCHAUDIO:
            if not options.whole:
                raise ValueError("a torchaudio model is swapped whole: leave `parts` out")
            forwards = forwards | _torchaudio()
        (cls,) = family.classes(family.model)
        if options.whole and (type(base).forward is not cls.forward or foreign_forward(base)):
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
        if _has_options(module):
            options.set_on(module)
        if cuda_graphs and is_base_model(module):
            module.__dict__[graphs.ATTRIBUTE] = graphs.Graphs()
        if _has_stock_extract_features(module):
            module.__dict__["extract_features"] = MethodType(torchaudio.extract_features, module)
    return model


def revert(model: Model) -> Model:
    """Make `model` stock again, whether `apply` or `use_kernels=True` swapped it, and return it."""
    for module in model.modules():
        unbind(module)
        module.__dict__.pop(graphs.ATTRIBUTE, None)
        if _has_options(module):
            Options(whole=False).set_on(module)
        if getattr(module.__dict__.get("extract_features"), "__func__", None) is torchaudio.extract_features:
            del module.__dict__["extract_features"]
    return model


def _has_options(module: nn.Module) -> bool:
    return isinstance(module, tuple(WHOLE)) or is_base_model(module)


def _has_stock_extract_features(module: Any) -> bool:
    if family_of(module) is not TORCHAUDIO or not is_base_model(module):
        return False
    stock: Any = TORCHAUDIO.classes(TORCHAUDIO.model)[0]
    return getattr(module.extract_features, "__func__", None) is stock.extract_features


def base_models(model: nn.Module) -> list[Any]:
    """Every model of our families in `model`, which must hold one."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if found := list(filter(is_base_model, modules)):
        return found
    inner = sorted({type(module).__name__ for module in modules[1:] if isinstance(module, PreTrainedModel)})
    name = type(model).__name__ + (f" (with {', '.join(inner)})" if inner else "")
    raise TypeError(
        f"{name} is not supported. It must be or hold "
        f"one of {', '.join(cls.__name__ for cls in every('Model'))}, or torchaudio's Wav2Vec2Model"
    )
