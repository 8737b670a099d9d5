"""Checkpointing for a function that draws nothing from PyTorch's generators.

It does what non-reentrant `torch.utils.checkpoint` does, without its checks on each saved tensor and its copies of the
generators' states. Those cost the host as much as the whole of a fused layer's forward and backward passes.
"""

from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Result = TypeVar("Result")


def recomputed(function: Callable[..., Result], first: Tensor, *others: Tensor | None) -> Result:
    """`function(first, *others)`, which keeps only these for the backward pass, and runs again there."""
    kind = first.device.type
    autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    # This node is never run. It holds the inputs as saved tensors, so that offloading and version checks apply to them.
    holder = _Hold.apply(first.new_empty(0).requires_grad_(), first, *others)
    needs_grad = [tensor is not None and tensor.requires_grad for tensor in (first, *others)]
    saved: dict[int, Tensor] = {}

    def fetch(index: int) -> Tensor:
        if index not in saved:
            held = zip(holder.grad_fn.saved_tensors, needs_grad, strict=True)
            inputs = [None if tensor is None else tensor.detach().requires_grad_(needs) for tensor, needs in held]
            order = count()
            keep = saved_tensors_hooks(lambda tensor: saved.__setitem__(next(order), tensor.detach()), _unused)
            with torch.enable_grad(), torch.autocast(*autocast), keep:
                function(*inputs)
        return saved.pop(index)

    indices = count()
    with saved_tensors_hooks(lambda _: next(indices), fetch):
        return function(first, *others)


class _Hold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.view(0)


def _unused(_: None) -> Tensor:
    raise RuntimeError("the graph of a recomputation is never differentiated")
