from typing import NamedTuple

from torch import Tensor


class RelativeBias(NamedTuple):
    """WavLM's gated position bias. The score of query i for key j, in head h, gains

        gate[i, h] * table[h, clamp(j - i, -reach, reach) + reach]

    Both may have any floating-point dtype, and must be finite. The kernels read float32, so that needs no cast.

    Attributes:
        table: `[heads, 2 * reach + 1]`
        gate: `[frames, heads]`, as from `relative_gate`.
    """

    table: Tensor
    gate: Tensor

    @property
    def reach(self) -> int:
        return self.table.shape[1] // 2

    def check(self, frames: int, heads: int) -> None:
        table, gate = self
        if table.dim() != 2 or table.shape[0] != heads or table.shape[1] % 2 == 0 or self.reach < 1:
            raise ValueError(
                f"the bias's table must be [{heads}, 2 * reach + 1] with a reach of 1 or more, not {tuple(table.shape)}"
            )
        if gate.shape != (frames, heads):
            raise ValueError(f"the bias's gate must be [{frames}, {heads}], not {tuple(gate.shape)}")
        if not (table.is_floating_point() and gate.is_floating_point()):
            raise ValueError(f"the bias's table and gate must be floating-point, not {table.dtype} and {gate.dtype}")
