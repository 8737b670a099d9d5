"""When we may read a module's weights in place of calling it.

A LoRA wrapper still has a `weight`, and an offloaded or pruned layer gets its weight from a hook. Fusing any of them
would silently compute something else.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .. import ops

Children = Mapping[str, nn.Module | None]
Forwards = dict[str, tuple[Callable, ...]]

_NORMS = (nn.LayerNorm.forward, nn.GroupNorm.forward)
FUSED: Forwards = {
    "conv": (nn.Conv1d.forward,),
    **dict.fromkeys(("layer_norm", "final_layer_norm", "norm"), _NORMS),
    "gru_rel_pos_linear": (nn.Linear.forward,),
    "rel_attn_embed": (nn.Embedding.forward,),
}
"""By attribute name, the children that are always fused and the `forward` they must have. Others can be called."""

LINEARS = frozenset(
    {"q_proj", "k_proj", "v_proj", "out_proj", "intermediate_dense", "output_dense"}
    | {"projection", "linear_1", "linear_2", "lm_head"}
)
"""Wrapped or quantised, these still act frame by frame. A module with no `in_features` might mix clips."""

_DROPOUTS = frozenset({"dropout", "intermediate_dropout", "output_dropout"})


def obstacle(children: Children, fused: Forwards = FUSED, skip: nn.Module | None = None) -> str | None:
    """Why these modules, or some below them, have to be called as usual. None if nothing is in the way."""
    for name, module in children.items():
        if module is None or module is skip:
            continue
        kind, state = type(module), module.__dict__
        if kind is nn.ModuleList:
            reason = next(filter(None, (obstacle({name: item}, fused) for item in state["_modules"].values())), None)
        elif is_intercepted(module):
            reason = f"{name} has a hook or a replaced forward"
        elif kind.forward not in fused[name] if name in fused else _might_mix_clips(name, module):
            reason = f"{name} is a {kind.__module__}.{kind.__name__}"
        else:
            reason = obstacle(state["_modules"], fused, skip) if state["_modules"] else None
        if reason:
            return reason
    return None


def _might_mix_clips(name: str, module: nn.Module) -> bool:
    if name in _DROPOUTS:
        return module.training and type(module).forward not in (nn.Dropout.forward, nn.Identity.forward)
    return name in LINEARS and not hasattr(module, "in_features")


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call does more than run the class's `forward`."""
    # `use_kernels=True` sets a forward on every activation that it knows, and that one computes the same.
    return has_hooks(module) or ("forward" in module.__dict__ and not hasattr(type(module), "kernel_layer_name"))


def has_hooks(module: nn.Module) -> bool:
    state = module.__dict__
    if state["_forward_pre_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return True
    if _global_forward_hooks or _global_forward_pre_hooks:
        return True
    return not all(map(is_recorder, hooks.values())) if (hooks := state["_forward_hooks"]) else False


def is_recorder(hook: Callable) -> bool:
    """Whether this is a hook that transformers leaves on each layer to collect `hidden_states`, and not a user's."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def dropout_rate(module: Any) -> float:
    """Of a dropout that is no obstacle."""
    return getattr(module, "p", 0) if module.training else 0


def activation_of(module: nn.Module, name: str = "activation") -> Callable[[Tensor], Tensor]:
    """torchaudio's modules hold none, and call GELU."""
    return module._modules.get(name) or module.__dict__.get(name, F.gelu)


def is_gelu(activation: Any) -> bool:
    if type(activation) is nn.GELU:
        return activation.approximate == "none"
    return activation is F.gelu or getattr(activation, "__dict__", {}).get("act") is F.gelu


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and not is_intercepted(module)


def weight_and_bias(module: Any) -> tuple[Tensor, Any]:
    """`nn.Module` finds a parameter only after the usual look-up has raised, which a single clip would notice."""
    state = module.__dict__
    held = state["_parameters"]
    # FSDP puts plain tensors in their place, and a parametrisation puts a property.
    if "weight" in held and "bias" in held and "weight" not in state and "bias" not in state:
        return held["weight"], held["bias"]
    return module.weight, module.bias


def norm_of(module: Any) -> ops.Norm:
    return ops.Norm(*weight_and_bias(module), module.eps)


def project(linear: Any, x: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """`activation(linear(x))` for packed `x`, fused as far as the two allow."""
    gelu = False
    if is_linear(linear):
        gelu = activation is not None and is_gelu(activation)
        x = ops.linear(x, *weight_and_bias(linear), gelu=gelu)
    else:
        x = linear(x[None])[0]
    return x if gelu or activation is None else activation(x)
