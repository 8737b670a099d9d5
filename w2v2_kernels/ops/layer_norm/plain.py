import torch
import torch.nn.functional as F
from torch import Tensor

from ..dropout import Dropout


def sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None or residual.dtype == x.dtype else torch.promote_types(x.dtype, residual.dtype)


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    dropout: Dropout | None,
    gelu: bool,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + (dropout(residual) if dropout else residual)
    out = F.layer_norm(total, total.shape[1:], weight, bias, eps)
    if gelu:
        out = F.gelu(out)
    return total, out.to(dtype or out.dtype)
