"""What keeps a stage of a model off the packed route. Each function gives the reason, or None.

The forward pass and `explain` both ask here, on every call, because hooks and wrappers come and go without notice.
"""

from typing import Any

from ..nn.fusing import obstacle
from . import sharding
from .binding import foreign_forward
from .families import Family, family_of

ATTENTIONS = "output_attentions needs the whole matrix of scores"


def feature_encoder(family: Family, model: Any) -> str | None:
    return obstacle({"feature_extractor": model.feature_extractor}, family.known)


def is_checkpointed(feature_encoder: Any) -> bool:
    trains = feature_encoder.training and getattr(feature_encoder, "_requires_grad", False)
    return trains and any(getattr(module, "gradient_checkpointing", False) for module in feature_encoder.modules())


def feature_projection(family: Family, model: Any) -> str | None:
    return obstacle({"feature_projection": family.projection(model)}, family.known)


def encoder(family: Family, model: Any, output_attentions: bool) -> str | None:
    """For the encoder as a whole. Each of its layers is asked about separately."""
    module = family.encoder(model)
    return (
        ATTENTIONS if output_attentions else obstacle({"encoder": module}, family.known, module._modules.get("layers"))
    )


def layer(family: Family, module: Any) -> str | None:
    if not sharding.is_sharded(module):
        return obstacle({"layers": module}, family.known)
    inner = sharding.unwrap(module)
    if sharding.own_class(inner).forward not in family.known["layers"] or foreign_forward(inner):
        return "a sharded layer has a forward of its own"
    return "a sharded layer has a hook" if sharding.has_users_hook(module) else children(inner)


def children(module: Any) -> str | None:
    """For a module that is swapped by itself, whose own hooks have run by then."""
    return obstacle(module._modules, family_of(module).known)
