"""The plain form's matrix products. `@` goes to MKL, which runs at half of oneDNN's rate on AMD CPUs."""

from typing import Any

import torch
from torch import Tensor

LEAST_WORK = 2**21
"""PyTorch hands oneDNN one head at a time, which pays from about this many multiply-adds for each thread."""


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for `[heads, rows, columns]`."""
    if (
        a.is_cpu
        and a.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and a.shape[1] * b.shape[1] * b.shape[2] >= LEAST_WORK * torch.get_num_threads()
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and not torch._C._are_functorch_transforms_active()
    ):
        return _OneDnn.apply(a, b)
    return a @ b


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        # It reads a transposed weight in place, but other strides would take its slow reference code.
        weights = b.mT.contiguous() if b.stride(1) == 1 else b.contiguous().mT
        linear = torch.ops.mkldnn._linear_pointwise.default
        return torch.stack([linear(x, weight, None, "none", [], "") for x, weight in zip(a, weights, strict=True)])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        d_a = product(d_out, b.mT) if needs_a else None
        if not needs_b:
            return d_a, None
        # The gradient lies in memory as `b` does, which saves a transposing copy.
        return d_a, product(d_out.mT, a).mT if b.stride(1) == 1 else product(a.mT, d_out)
