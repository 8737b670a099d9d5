"""`explain`: which back end each part of a model takes, and why."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ..nn.attention import reads_weights
from ..nn.fusing import LINEARS, is_gelu, is_linear
from ..ops import backend
from ..ops.attention import MAX_HEAD_SIZE
from ..ops.first_conv import MAX_TAPS
from . import graphs, heads, parts, routes, torchaudio
from .binding import is_bound, is_whole
from .families import CTC_MODELS, TORCHAUDIO, family_of
from .registry import ATTENTION
from .stages import asks_for
from .swap import base_models

_STOCK = "it is not swapped"


class Part(NamedTuple):
    """`backend` is "triton" or "pytorch" for our ops, and "stock" for the transformers module on padded rows."""

    name: str
    backend: Literal["triton", "pytorch", "stock"]
    reason: str


class Report(list[Part]):
    """A list of parts that prints as a table."""

    def __repr__(self) -> str:
        width = max(len(part.name) for part in self)
        return "\n".join(f"{part.name:{width}}  {part.backend:7}  {part.reason}" for part in self)


def explain(model: nn.Module, *, output_attentions: bool | None = None) -> Report:
    """Which back end each part of `model` takes, and why."""
    report = Report()
    for base in base_models(model):
        attentions = asks_for(base, {}, "output_attentions") if output_attentions is None else output_attentions
        report += (_whole if is_whole(base) else _by_parts)(base, bool(attentions))
    for head in model.modules():
        if isinstance(head, CTC_MODELS):
            swapped = is_whole(head) and heads.reaches_packed_base(head)
            blocked = heads.ctc_obstacle(head) or (None if swapped else _STOCK)
            report.append(_part("lm_head", head.lm_head, blocked))
    return report


def _whole(model: Any, attentions: bool) -> Iterator[Part]:
    family = family_of(model)
    outer = torchaudio.encoder_obstacle(model) if family is TORCHAUDIO else None
    encoder, blocked = family.encoder(model), outer or routes.encoder(family, model, attentions)
    yield _part("feature_encoder", model.feature_extractor, routes.feature_encoder(family, model))
    yield _part("feature_projection", family.projection(model), outer or routes.feature_projection(family, model))
    yield _part("positional_conv", encoder.pos_conv_embed, blocked)
    obstacles = [blocked or routes.layer(family, layer) for layer in encoder.layers]
    yield from _per_layer("attention", encoder.layers, obstacles)
    yield from _per_layer("feed_forward", encoder.layers, obstacles)
    if model._modules.get("adapter") is not None:
        yield Part("adapter", "stock", "it has no kernel, and runs with the padding hidden from it")
    if graphs.Graphs.of(model):
        gpu = backend.choose(next(model.parameters()))
        why = gpu if isinstance(gpu, str) else graphs.obstacle(family, model)
        used = "for up to {} frames in {} clips, without gradients".format(*graphs.LARGEST)
        yield Part("cuda_graphs", "pytorch" if isinstance(gpu, str) else "triton", f"not used: {why}" if why else used)


def _by_parts(model: Any, attentions: bool) -> Iterator[Part]:
    features, encoder = model.feature_extractor, family_of(model).encoder(model)
    positions = encoder.pos_conv_embed
    yield _part("feature_encoder", features, routes.children(features) if is_bound(features) else _STOCK)
    yield Part("feature_projection", "stock", _STOCK)
    yield _part("positional_conv", positions, routes.children(positions) if is_bound(positions) else _STOCK)
    # WavLM has no attention interface, and ignores the setting.
    chosen = getattr(model, "_supports_sdpa", False) and model.config._attn_implementation == ATTENTION
    swapped = is_bound(encoder) or chosen
    blocked = parts.attention_obstacle(encoder, attentions) if swapped else _STOCK
    yield from _per_layer("attention", encoder.layers, [blocked] * len(encoder.layers))
    yield Part("feed_forward", "stock", _STOCK)


def _per_layer(name: str, layers: Any, obstacles: list[str | None]) -> Iterator[Part]:
    """One line for each run of layers that take the same route."""
    found = [_part(name, getattr(layer, name, layer), why) for layer, why in zip(layers, obstacles, strict=True)]
    for part, run in groupby(range(len(found)), key=found.__getitem__):
        indices = list(run)
        span = f"{indices[0]}-{indices[-1]}" if len(indices) > 1 else indices[0]
        yield part if len(indices) == len(found) else part._replace(name=f"{name}[{span}]")


def _part(name: str, module: Any, blocked: str | None) -> Part:
    if blocked:
        return Part(name, "stock", blocked)
    # FSDP's flat parameter leaves plain tensors in the modules.
    views = (view for child in module.modules() for view in vars(child).values() if isinstance(view, Tensor))
    if not (weights := [weight for weight in (*module.parameters(), *views) if weight.is_floating_point()]):
        return Part(name, "pytorch", "its weights are quantised, and its linear layers are called as modules")
    # A sharded weight is an ordinary tensor by the time that it is used.
    gpu = backend.choose(*(getattr(weight, "_local_tensor", weight) for weight in weights))
    if name == "attention" and module.head_dim > MAX_HEAD_SIZE:
        gpu = f"heads are wider than {MAX_HEAD_SIZE}"
    notes = [gpu if isinstance(gpu, str) else f"sm_{gpu.capability}, {str(weights[0].dtype).removeprefix('torch.')}"]
    if name == "feature_encoder" and module.conv_layers[0].conv.kernel_size[0] > MAX_TAPS:
        notes.append(f"the first layer has over {MAX_TAPS} taps and takes pytorch")
    for path, child in module.named_modules():
        slot = path.rpartition(".")[2]
        if slot in ("activation", "intermediate_act_fn") and not is_gelu(child):
            notes.append(f"{type(child).__name__} is not fused")
        elif slot in LINEARS and not is_linear(child):
            use = "as in stock only its weight is read" if reads_weights(module) else "is called as a module"
            notes.append(f"{slot} is wrapped, and {use}")
    return Part(name, "pytorch" if isinstance(gpu, str) else "triton", "; ".join(dict.fromkeys(notes)))
