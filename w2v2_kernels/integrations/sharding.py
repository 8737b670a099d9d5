"""Recognising a layer that FSDP has sharded, in either of its forms, by attributes alone."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..nn.fusing import is_recorder

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def unwrap(layer: nn.Module) -> Any:
    """The layer inside `FullyShardedDataParallel`, and inside the checkpointing wrapper that goes with it."""
    for name in _WRAPPED:
        if (inner := layer._modules.get(name)) is not None:
            return unwrap(inner)
    return layer


def is_sharded(layer: nn.Module) -> bool:
    """Whether the layer has such a wrapper, or the hooks of `fully_shard`."""
    return unwrap(layer) is not layer or hasattr(type(layer), "unshard")


def is_foreign(hook: Callable) -> bool:
    """Whether a hook on such a layer is a user's, who expects padded rows."""
    return not (is_recorder(hook) or getattr(hook, "__module__", "").startswith("torch.distributed."))
