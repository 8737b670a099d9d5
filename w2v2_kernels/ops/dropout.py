"""Dropout whose mask is a hash of a seed and a position.

No mask is stored: the backward pass and a checkpoint's second run compute it again, in tiles of any shape. Every back
end gets the same mask. `primitives.keeps` is this file's twin on the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

ODD = (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39)
"""The hash's multipliers. All its arithmetic is on signed 32-bit integers, and wraps."""


class Dropout(NamedTuple):
    """One use of dropout. `Draws` makes these.

    Attributes:
        seed: Two int32 on the device, so that a captured graph can draw anew.
        site: Tells apart the uses of one seed.
    """

    rate: float
    seed: Tensor
    site: int

    @property
    def threshold(self) -> int:
        """The lowest hash that is kept."""
        return min(round(self.rate * 2**32), 2**32 - 1) - 2**31

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def keeps(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Which positions are kept, for integer `rows` and `columns` that broadcast."""
        row_keys = _mix(_mix(self.seed[0] + self.site) + rows.int())
        bits = (row_keys ^ _mix(self.seed[1] + columns.int())).mul_(ODD[2])
        return bits.bitwise_xor_(bits >> 15).mul_(ODD[0]) >= self.threshold

    def __call__(self, x: Tensor) -> Tensor:
        """The plain form, for `[frames, channels]`."""
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        return x * self.keeps(rows[:, None], columns) * self.gain


class Draws:
    """Hands out dropouts, with seeds from PyTorch's generator, which a checkpoint restores for its second run.

    With `one_seed` they all share the first, which saves a launch for each. Those must be drawn outside checkpoints.
    """

    def __init__(self, device: torch.device, *, one_seed: bool = False) -> None:
        self._device, self._one_seed, self._sites = device, one_seed, 0

    def __call__(self, rate: float) -> Dropout | None:
        if not 0 <= rate <= 1:
            raise ValueError(f"a dropout rate must be from 0 to 1, not {rate}")
        if rate == 0:
            return None
        if not self._one_seed:
            return Dropout(rate, self._draw(), 1)
        if not self._sites:
            self._seed = self._draw()
        self._sites += 1
        return Dropout(rate, self._seed, self._sites)

    def _draw(self) -> Tensor:
        return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=self._device)


def dropout_fields(dropout: Dropout | None) -> tuple[float, Tensor | None, int]:
    """What an operator takes in its place."""
    return (0.0, None, 0) if dropout is None else (dropout.rate, dropout.seed, dropout.site)


def dropout_arguments(dropout: Dropout | None, like: Tensor) -> dict[str, Any]:
    """For a kernel with the parameters `seed`, `site`, `threshold` and `gain`. Without dropout, `seed` is None."""
    if dropout is None:
        return {"seed": None, "site": 0, "threshold": 0, "gain": 1.0}
    if dropout.seed.device != like.device:
        raise ValueError(f"the dropout was drawn on {dropout.seed.device}, but the tensor is on {like.device}")
    return {"seed": dropout.seed, "site": dropout.site, "threshold": dropout.threshold, "gain": dropout.gain}


def _mix(bits: Tensor) -> Tensor:
    """A bijection. The masks make the shifts logical ones."""
    bits = (bits ^ (bits >> 16) & 0xFFFF) * ODD[0]
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * ODD[1]
    return bits ^ (bits >> 16) & 0xFFFF
