import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None, gelu: bool, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    out = F.layer_norm(total, total.shape[1:], weight, bias, eps)
    if gelu:
        out = F.gelu(out)
    return total, out.to(dtype or out.dtype)
