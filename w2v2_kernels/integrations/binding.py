"""Setting a module instance's `forward`, as the `kernels` library does. Classes and parameters stay as they are.

accelerate sets it too, and its wrappers have to survive. For a `device_map`, the wrapper calls `_old_forward`, so we go
there. For mixed precision it closes over the `forward` that it finds: either ours is inside already, or ours calls it.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..nn.unpadded import is_exporting
from .options import Options

UNCOMPILED = "a swapped model is fused already, and chooses its route from hooks and lengths on the host"
_OURS: set[Callable] = set()
_BY_CLASS: dict[type, Callable] = {}
_REPLACED = "_w2v2_replaced_forward"


def stand_in(cls: type[nn.Module], ours: Callable, *, whole: bool, exports: bool = False) -> Callable:
    """A `forward` for instances of `cls` that runs `ours`. It has the stock signature, which `Trainer` reads.

    Exporters get the stock one, unless ours `exports`.
    """
    later = list(inspect.signature(cls.forward).parameters)[4:]

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (whole and not Options.of(self).whole) or (not exports and is_exporting()):
            return stock_forward(self)(*args, **kwargs)
        # The families agree on three arguments, and differ in those after them.
        return ours(self, *args[:3], **dict(zip(later, args[3:], strict=False)), **kwargs)

    # Not `functools.wraps`: accelerate takes its wrapper off by following `__wrapped__` to the end.
    forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]
    forward.__doc__ = cls.forward.__doc__
    _OURS.add(forward)
    _BY_CLASS[cls] = torch.compiler.disable(forward, reason=UNCOMPILED)
    return _BY_CLASS[cls]


def stock_forward(module: nn.Module) -> Callable:
    """What a call would run without us."""
    return module.__dict__.get(_REPLACED) or partial(type(module).forward, module)


def foreign_forward(module: nn.Module) -> Callable | None:
    """A `forward` that someone else set on this instance, unless it has ours inside."""
    if is_bound(module):
        return module.__dict__.get(_REPLACED)
    forward = module.__dict__.get(_slot(module))
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def bind(module: nn.Module, forward: Callable) -> None:
    if not is_bound(module):
        if foreign := foreign_forward(module):
            module.__dict__[_REPLACED] = foreign
        module.__dict__[_slot(module)] = MethodType(forward, module)
        module.__dict__["__reduce_ex__"] = partial(_reduce, module)


def _reduce(module: nn.Module, protocol: int) -> tuple:
    """Pickle saves a method by its name, and so would silently bring the stock `forward` back."""
    create, arguments, state, *rest = cast(tuple, type(module).__reduce_ex__(module, protocol))
    for cls, forward in _BY_CLASS.items():
        if getattr(state.get("forward"), "__func__", None) is forward:
            state = state | {"forward": _Rebinding(module, cls)}
    return create, arguments, state, *rest


class _Rebinding(NamedTuple):
    module: nn.Module
    cls: type

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _method, tuple(self)


def _method(module: nn.Module, cls: type) -> MethodType:
    return MethodType(_BY_CLASS[cls], module)


def unbind(module: nn.Module) -> None:
    """Inside a wrapper ours has to stay, and then it is the module's `Options` that turn it off."""
    slot = _slot(module)
    function = getattr(module.__dict__.get(slot), "__func__", None)
    if function in _OURS or getattr(function, "__wrapped__", None) in _OURS:
        del module.__dict__[slot]
        module.__dict__.pop("__reduce_ex__", None)
        if _REPLACED in module.__dict__ or slot != "forward":
            module.__dict__[slot] = module.__dict__.pop(_REPLACED, None) or MethodType(type(module).forward, module)


def is_bound(module: nn.Module) -> bool:
    forward = module.__dict__.get(_slot(module))
    return forward is not None and inspect.unwrap(getattr(forward, "__func__", forward)) in _OURS


def is_whole(module: nn.Module) -> bool:
    """Whether this base model or head runs packed."""
    return is_bound(module) and Options.of(module).whole


def _slot(module: nn.Module) -> str:
    return "_old_forward" if "_hf_hook" in module.__dict__ and "_old_forward" in module.__dict__ else "forward"
