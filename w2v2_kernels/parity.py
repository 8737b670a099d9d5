"""The one tolerance rule, for the tests, the benchmarks and `w2v2-kernels check`."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Clips = Tensor | Sequence[Tensor]


class Parity(NamedTuple):
    """Relative L2 errors against stock in float64, and the most that ours may be."""

    ours: float
    stock: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.ours <= self.limit


def compare(ours: Clips, stock: Clips, exact: Clips, dtype: torch.dtype) -> Parity:
    """We may have twice the error of `stock`, which ran in the same `dtype`, plus three units of rounding."""
    theirs = relative_error(stock, exact)
    return Parity(relative_error(ours, exact), theirs, 2 * theirs + 3 * torch.finfo(dtype).eps / 2)


def relative_error(found: Clips, exact: Clips) -> float:
    """The L2 error relative to `exact`, pooled over clips. NaN anywhere gives NaN, which passes no limit."""
    found, exact = ([clips] if isinstance(clips, Tensor) else clips for clips in (found, exact))
    error = size = 0.0
    for one, other in zip(found, exact, strict=True):
        if one.shape != other.shape:
            raise ValueError(f"cannot compare shapes {tuple(one.shape)} and {tuple(other.shape)}")
        reference = other.detach().double()
        error += float((one.detach().to(reference) - reference).square().sum())
        size += float(reference.square().sum())
    return (error / size if size else error) ** 0.5


def twin(module: nn.Module) -> Any:
    """A copy that shares the weights, so that one can be swapped and compared with the other."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
