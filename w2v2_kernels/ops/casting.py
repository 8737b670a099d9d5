"""What the backward passes of products share: weights in the product's dtype, and gradients in the weights'."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stacked(dtype: torch.dtype, *groups: Sequence[Tensor]) -> list[Tensor]:
    """Each group's tensors joined along their first axis, in `dtype`. One launch does all the casts."""
    joined: list[Tensor] = []
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    for group in groups:
        first, count = group[0], len(group)
        if count > 1:
            size = first.shape
            joined.append(first.new_empty(count * size[0], *size[1:], dtype=dtype))
            targets += joined[-1].chunk(count)
        elif first.dtype != dtype:
            joined.append(torch.empty_like(first, dtype=dtype))
            targets.append(joined[-1])
        else:
            joined.append(first)
            continue
        sources += group
    if targets:
        torch._foreach_copy_(targets, sources)
    return joined


def weight_gradient(d_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`d_out.T @ x` in `dtype`. For float32 weights under autocast, cuBLAS writes its sums as they are."""
    if x.is_cuda and dtype == torch.float32 != x.dtype:
        return torch.mm(d_out.T, x, out_dtype=dtype)
    return torch.mm(d_out.T, x).to(dtype)
