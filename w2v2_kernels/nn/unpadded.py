"""Calling convolutional modules on padded rows, as hooks expect, while each clip gets its result alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Unpadded(TorchFunctionMode):
    """In this context and thread, `conv1d` reads zeros past each clip, and `group_norm` takes no statistics there.

    Tensors are `[clips, channels, width]`, and their width tells which lengths they have.
    """

    def __init__(self, width: int, lengths: Sequence[int]) -> None:
        super().__init__()
        self.lengths = {width: list(lengths)}

    def zero_padding(self, x: Tensor) -> Tensor:
        width = x.shape[2]
        if min(self.lengths[width]) == width:
            return x
        lengths = torch.tensor(self.lengths[width], device=x.device)
        return x.where(torch.arange(width, device=x.device) < lengths[:, None, None], 0)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        ours = self._conv if func is F.conv1d else self._group_norm if func is F.group_norm else func
        return ours(*args, **kwargs or {})

    def _conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int], padding: tuple[int], *rest: Any
    ) -> Tensor:
        out = F.conv1d(self.zero_padding(x), weight, bias, stride, padding, *rest)
        lost = weight.shape[2] - 2 * padding[0]
        lengths = [length and max(0, (length - lost) // stride[0] + 1) for length in self.lengths[x.shape[2]]]
        self.lengths[out.shape[2]] = lengths
        return out

    def _group_norm(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        width = x.shape[2]
        # `F.group_norm` refuses a single value per channel, which a clip of one patch has.
        rows = (row[None, :, : max(2, length)] for row, length in zip(x, self.lengths[width], strict=True))
        return torch.cat([F.pad(F.group_norm(row, *args, **kwargs), (0, width - row.shape[2])) for row in rows])
