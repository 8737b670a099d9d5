"""Recognising a layer that FSDP has sharded, in either of its forms, by attributes alone."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..nn.fusing import is_recorder

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def unwrap(layer: nn.Module) -> Any:
    """The layer inside `FullyShardedDataParallel`, and inside the checkpointing wrapper that goes with it."""
    inner = _inside(layer)
    return layer if inner is None else unwrap(inner)


def is_sharded(layer: nn.Module) -> bool:
    """Whether the layer has such a wrapper, or the hooks of `fully_shard`."""
    return _inside(layer) is not None or hasattr(type(layer), "unshard")


def own_class(layer: nn.Module) -> type[nn.Module]:
    """The class from before `fully_shard`, whose subclass gets a `forward` of its own from transformers."""
    return next(cls for cls in type(layer).__mro__ if issubclass(cls, nn.Module) and not hasattr(cls, "unshard"))


def has_users_hook(layer: nn.Module) -> bool:
    """Whether the layer or one of its wrappers has a hook that expects padded rows."""
    kinds = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    if any(_is_users(hook) for hooks in kinds for hook in hooks.values()):
        return True
    return (inner := _inside(layer)) is not None and has_users_hook(inner)


def _inside(wrapper: nn.Module) -> nn.Module | None:
    for name in _WRAPPED:
        if name in wrapper._modules:
            return wrapper._modules[name]
    return None


def _is_users(hook: Callable) -> bool:
    return not (is_recorder(hook) or getattr(hook, "__module__", "").startswith("torch.distributed."))
