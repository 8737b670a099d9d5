import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import needs_grad, product_dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    if _suits_onednn(x, weight, bias):
        # `F.linear` goes to MKL, which runs at half this rate on AMD CPUs and cannot fuse GELU.
        bias = None if bias is None else bias.contiguous()
        # With no activation, oneDNN 3.14 sums a whole row in one chain, which doubles the error. This one does nothing.
        activation = ("gelu", [], "none") if gelu else ("leaky_relu", [1.0], "")
        return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, *activation)
    out = F.linear(x, weight, bias)
    return F.gelu(out) if gelu else out


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        x.is_cpu
        and not needs_grad(x, weight, bias)
        and x.dtype == weight.dtype == product_dtype(weight)
        and type(weight) in (Tensor, torch.nn.Parameter)
        and x.numel() > 0
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and (x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and _has_bfloat16()))
    )


@functools.cache
def _has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()
