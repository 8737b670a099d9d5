"""Launching Triton kernels: by keyword, on the operands' GPU, and with little work on the host."""

import functools
import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import Gpu

_SCALARS = (tl.int32, tl.float32)

OPTIONS = {"enable_fp_fusion": True}
"""For every compile. The kernels count on fused multiply-adds, which Triton 3.10 will not make by default."""


class Kernel:
    """Decorator in place of `triton.jit` for a kernel that the host launches.

    Parameters are `tl.constexpr`, run-time scalars (`tl.int32`, `tl.float32`) or tensors. Scalars are never specialised
    on, so no length or batch size causes a compile. That also makes the compiled variant cheap to find, and after the
    first launch we go straight to it: a single clip is bound by the host, and Triton's own look-up costs more than the
    launch does.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
        constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        scalars = [name for name, kind in kinds.items() if any(kind is scalar for scalar in _SCALARS)]
        self.name = function.__name__
        self.jit = triton.jit(function, do_not_specialize=scalars)
        self._in_order = itemgetter(*kinds)
        self._constants = itemgetter("num_warps", "num_stages", *constants)
        self._tensors = [name for name in kinds if name not in constants and name not in scalars]
        self._compiled: dict[tuple, Any] = {}

    def __call__(self, gpu: Gpu, grid: tuple[int, ...], **arguments: Any) -> None:
        if gpu.ordinal != torch.cuda.current_device():
            with torch.cuda.device(gpu.ordinal):
                return self(gpu, grid, **arguments)
        # What Triton specialises on: a tensor's dtype and alignment, a descriptor's dtype, and None.
        key = [gpu.ordinal, self._constants(arguments)]
        for name in self._tensors:
            if (operand := arguments[name]) is None:
                key.append(None)
            elif isinstance(operand, Tensor):
                key.append((operand.dtype, operand.data_ptr() % 16 == 0))
            else:
                key.append(operand.base.dtype)
        if compiled := self._compiled.get(tuple(key)):
            compiled[(*grid, 1, 1)](*self._in_order(arguments), stream=torch._C._cuda_getCurrentRawStream(gpu.ordinal))
        else:
            self._compiled[tuple(key)] = self.jit[grid](**arguments, **OPTIONS)


@functools.lru_cache(maxsize=None, typed=True)
def keywords(settings: Any) -> dict[str, Any]:
    """A named tuple of launch settings, as arguments."""
    return settings._asdict()


def cdiv(total: int, block: int) -> int:
    """Triton's own `cdiv` and `next_power_of_2` are wrapped for use in kernels, which costs microseconds a call."""
    return -(-total // block)


def power_of_two(size: int, least: int = 1) -> int:
    """The first power of two that is at least `size` and `least`."""
    return 1 << (max(size, least) - 1).bit_length()
