"""Calling convolutional modules on padded rows, for hooks and exporters, while each clip gets its result alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def is_exporting() -> bool:
    """Whether the call is being recorded for another runtime, which has only standard operators."""
    # torch 2.11 takes the first to be true under `torch.compile` too.
    return (torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()) or torch.jit.is_tracing()


def check_groups(groups: int, channels: int) -> None:
    if groups != channels:
        raise ValueError(f"the feature encoder's group norm must have {channels} groups, one per channel, not {groups}")


class Unpadded(TorchFunctionMode):
    """In this context and thread, `conv1d` reads zeros past each clip, and `group_norm` takes no statistics there.

    Tensors are `[clips, channels, width]`, and their width tells which lengths they have. No length is read on the
    host, so an exported graph serves any. Without `norms`, `group_norm` is left as it is.
    """

    def __init__(self, width: int, lengths: Tensor, *, norms: bool = True) -> None:
        super().__init__()
        self._norms = norms
        self._lengths = {_example(width): lengths}

    def lengths(self, width: int) -> Tensor:
        return self._lengths[_example(width)]

    def mask(self, width: int, device: torch.device) -> Tensor:
        """`[clips, width]`, true on each clip's own frames."""
        return torch.arange(width, device=device) < self.lengths(width).to(device)[:, None]

    def zero_padding(self, x: Tensor) -> Tensor:
        return x.masked_fill(~self.mask(x.shape[2], x.device)[:, None], 0)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        ours = self._conv if func is F.conv1d else self._group_norm if func is F.group_norm and self._norms else func
        return ours(*args, **kwargs or {})

    def _conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int], padding: tuple[int], *rest: Any
    ) -> Tensor:
        # With no padding of its own, a convolution reads past a clip only for frames that are past it too.
        out = F.conv1d(self.zero_padding(x) if padding[0] else x, weight, bias, stride, padding, *rest)
        before = self.lengths(x.shape[2])
        after = (before + (2 * padding[0] - weight.shape[2] + stride[0])).clamp(min=0) // stride[0]
        self._lengths[_example(out.shape[2])] = after * (before > 0)
        return out

    def _group_norm(
        self, x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        check_groups(groups, _example(x.shape[1]))
        width, wide = x.shape[2], torch.promote_types(x.dtype, torch.float32)
        padding = ~self.mask(width, x.device)[:, None]
        count = self.lengths(width).to(x.device, wide).clamp(min=1)[:, None, None]
        real = x.to(wide).masked_fill(padding, 0)
        centred = (real - real.sum(2, keepdim=True) / count).masked_fill(padding, 0)
        out = centred * (centred.square().sum(2, keepdim=True) / count + eps).rsqrt()
        if weight is not None and bias is not None:
            out = out * weight[:, None] + bias[:, None]
        return out if x.is_cuda and torch.is_autocast_enabled("cuda") else out.to(x.dtype)


def _example(width: Any) -> int:
    """A width that is being traced, at its value in this call. `int` would make an exporter fix it there."""
    return width.node.hint if hasattr(width, "node") else int(width)
