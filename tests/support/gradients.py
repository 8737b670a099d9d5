"""Comparing an op's gradients with those of a stock computation."""

import pytest
import torch

from .models import assert_parity

PRECISIONS = pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, False), (torch.float16, False), (torch.float16, True), (torch.bfloat16, True)],
    ids=["float32", "float16", "float16 autocast", "bfloat16 autocast"],
)


def with_gradients(function, operands):
    """The results of `function(*operands)`, then each operand's gradient for seeded gradients of the results."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    results = function(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    # Every dtype holds these exactly, so that all sides get the same.
    generator = torch.Generator().manual_seed(0)
    upstream = [(torch.randint(-64, 65, one.shape, generator=generator) / 32).to(one) for one in results]
    return [*results, *torch.autograd.grad(results, leaves, upstream)]


def assert_gradients(ours, reference, *operands, dtype, autocast=False):
    """Each result and each operand's gradient meets the tolerance rule by itself, and has the reference's dtype.

    With `autocast`, the operands keep their own dtypes, and `dtype` is autocast's.
    """

    def cast(function):
        return torch.autocast(operands[0].device.type, dtype, enabled=autocast)(function)

    found, same = with_gradients(cast(ours), operands), with_gradients(cast(reference), operands)
    exact = with_gradients(reference, [operand.double() for operand in operands])
    for one, stock, truth in zip(found, same, exact, strict=True):
        assert one.dtype == stock.dtype
        assert_parity(one, stock, truth, dtype)


def mask(dropout, frames, channels):
    """What `dropout` keeps of `[frames, channels]`."""
    rows, columns = (torch.arange(size, device=dropout.seed.device) for size in (frames, channels))
    return dropout.keeps(rows[:, None], columns)
