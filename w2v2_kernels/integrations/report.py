"""`explain`: which back end each part of a model takes, and why."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from transformers import Wav2Vec2ForCTC

from ..nn.fusing import LINEARS, is_gelu, is_linear, obstacle
from ..ops import backend
from ..ops.attention import MAX_HEAD_SIZE
from ..ops.first_conv import MAX_TAPS
from . import heads, routes
from .binding import is_bound, is_whole
from .registry import ATTENTION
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
        attentions = base.config.output_attentions if output_attentions is None else output_attentions
        report += (_whole if is_whole(base) else _by_parts)(base, bool(attentions))
    for head in model.modules():
        if isinstance(head, Wav2Vec2ForCTC):
            blocked = heads.ctc_obstacle(head) or (None if is_whole(head) else _STOCK)
            report.append(_part("lm_head", head.lm_head, blocked))
    return report


def _whole(model: Any, attentions: bool) -> Iterator[Part]:
    encoder, blocked = model.encoder, routes.encoder(model, attentions)
    yield _part("feature_encoder", model.feature_extractor, routes.feature_encoder(model))
    yield _part("feature_projection", model.feature_projection, routes.feature_projection(model))
    yield _part("positional_conv", encoder.pos_conv_embed, blocked)
    obstacles = [blocked or routes.layer(layer) for layer in encoder.layers]
    yield from _per_layer("attention", encoder.layers, obstacles)
    yield from _per_layer("feed_forward", encoder.layers, obstacles)
    if model.adapter is not None:
        yield Part("adapter", "stock", "it has no kernel, and runs with the padding hidden from it")


def _by_parts(model: Any, attentions: bool) -> Iterator[Part]:
    features, encoder = model.feature_extractor, model.encoder
    positions = encoder.pos_conv_embed
    yield _part("feature_encoder", features, routes.children(features) if is_bound(features) else _STOCK)
    yield Part("feature_projection", "stock", _STOCK)
    yield _part("positional_conv", positions, obstacle(positions._modules) if is_bound(positions) else _STOCK)
    blocked = None
    if not (is_bound(encoder) or model.config._attn_implementation == ATTENTION):
        blocked = _STOCK
    elif attentions:
        blocked = routes.ATTENTIONS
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
            notes.append(f"{slot} is wrapped, and is called as a module")
    return Part(name, "pytorch" if isinstance(gpu, str) else "triton", "; ".join(dict.fromkeys(notes)))
