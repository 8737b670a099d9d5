"""Setting a module instance's `forward`, as the `kernels` library does. Classes and parameters stay as they are."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from .options import Options

_OURS: set[Callable] = set()


def stand_in(cls: type[nn.Module], ours: Callable, *, whole: bool) -> Callable:
    """A `forward` for instances of `cls` that runs `ours`. It has the stock signature, which `Trainer` reads."""

    # Lengths are Python values here, which a compiler or a tracer would turn into constants.
    @torch.compiler.disable
    @wraps(cls.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (whole and not Options.of(self).whole) or torch.jit.is_tracing() or torch.compiler.is_exporting():
            return cls.forward(self, *args, **kwargs)
        return ours(self, *args, **kwargs)

    _OURS.add(forward)
    return forward


def bind(module: nn.Module, forward: Callable) -> None:
    module.__dict__[_slot(module)] = MethodType(forward, module)


def unbind(module: nn.Module) -> None:
    if is_bound(module):
        if _slot(module) == "forward":
            del module.__dict__["forward"]
        else:
            bind(module, type(module).forward)


def is_bound(module: nn.Module) -> bool:
    return getattr(module.__dict__.get(_slot(module)), "__func__", None) in _OURS


def _slot(module: nn.Module) -> str:
    """With a `device_map`, accelerate's wrapper is the `forward`, and it calls `_old_forward`."""
    wrapped = "_old_forward" in module.__dict__ and not isinstance(module.__dict__.get("forward"), MethodType)
    return "_old_forward" if wrapped else "forward"
