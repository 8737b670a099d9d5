"""`register`: making `use_kernels=True` and `attn_implementation="w2v2_kernels"` find us, in process and offline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from . import parts
from .binding import bind
from .options import GroupNorm, Options
from .swap import WHOLE

ATTENTION = "w2v2_kernels"
_REQUESTS = {cls: partial(forward) for cls, forward in WHOLE.items()}


def register(*, group_norm: GroupNorm = "clip") -> None:
    """Have `from_pretrained(..., use_kernels=True)` swap our kernels into every model of our families in this process.

    `attn_implementation="w2v2_kernels"` then swaps attention alone. `group_norm` is as for `apply`.
    """
    import kernels

    Options.registered = Options(group_norm=group_norm)
    AttentionInterface.register(ATTENTION, parts.attention_interface)
    AttentionMaskInterface.register(ATTENTION, parts.mask_interface)

    # The device is looked up once, on loading, and models move afterwards. Our forward goes by its input.
    mapping: dict[str, dict] = {}
    for cls in WHOLE:
        name = _LayerName(f"w2v2_kernels.{cls.__name__}", cls.forward)
        kernels.replace_kernel_forward_from_hub(cls, name)
        mapping[name.name] = dict.fromkeys(("cpu", "cuda", "mps", "rocm", "xpu"), _Repository(_REQUESTS[cls]))
        cls.__setattr__ = _setattr  # type: ignore[method-assign, assignment]
    # transformers maps GELU to a kernel on the Hub, and fails to load on a GPU when offline. A narrower range of
    # devices outranks that entry, and is not overwritten by it.
    gpus = kernels.Device(type="cuda", properties=kernels.CUDAProperties(min_capability=1, max_capability=9999))
    mapping["GeLU"] = {gpus: _Repository(_stock_gelu)}
    kernels.register_kernel_mapping(mapping)


def _setattr(self: Any, name: str, value: Any) -> None:
    """`kernels` assigns `forward` at every change of mode, which would drop a wrapper such as `Trainer`'s autocast.

    So what it assigns is only a request, which binds ours if that is not there yet.
    """
    function = getattr(value, "__func__", None) if name == "forward" else None
    if function in _REQUESTS.values():
        bind(self, function.func)  # type: ignore[union-attr]
    elif function is type(self).forward and _is_taken_for_meta(self):
        bind(self, next(forward for cls, forward in WHOLE.items() if cls.forward is function))
    else:
        nn.Module.__setattr__(self, name, value)


def _is_taken_for_meta(model: Any) -> bool:
    """transformers 5.17 looks up an offloaded model's kernels under "meta", finds none, and assigns stock's forward."""
    return "_hf_hook" in model.__dict__ and model.device.type == "meta" and not hasattr(model, "reset_kernels")


def _stock_gelu(self: Any, input: Tensor) -> Tensor:
    return self.act(input)


@dataclass(frozen=True)
class _Repository:
    """A layer that is already in this process, in the form in which `kernels` loads one."""

    forward: Callable

    def load(self) -> type[nn.Module]:
        return type("Layer", (nn.Module,), {"forward": staticmethod(self.forward)})


@dataclass(frozen=True)
class _LayerName:
    """The mark that makes a class swappable. A subclass with its own `forward` does not inherit it, and keeps that."""

    name: str
    forward: Callable

    def __get__(self, instance: nn.Module | None, owner: type[nn.Module]) -> str:
        if owner.forward is not self.forward:
            raise AttributeError("kernel_layer_name")
        return self.name
