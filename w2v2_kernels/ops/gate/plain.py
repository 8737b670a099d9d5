import torch
from torch import Tensor


def relative_gate(x: Tensor, weight: Tensor, bias: Tensor, constant: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    heads, head = constant.numel(), weight.shape[1]
    weight, bias = weight.reshape(2, 4, head).sum(1, dtype=wide), bias.reshape(2, 4, 1).sum(1, dtype=wide)
    with torch.autocast(x.device.type, enabled=False):
        # With the two outputs first, what follows runs over dense rows.
        a, b = torch.addmm(bias, weight, x.to(wide).reshape(-1, head).T).sigmoid().view(2, len(x), heads)
    return a * (b * constant.flatten().to(wide) - 1) + 2
