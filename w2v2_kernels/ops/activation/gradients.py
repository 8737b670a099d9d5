from typing import Any

import torch
from torch import Tensor

from ..backend import Gpu, first_order
from ..dropout import Dropout
from . import kernels


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gpu: Gpu, x: Tensor, gelu: bool, dropout: Dropout | None) -> Tensor:
        ctx.settings = gpu, gelu, dropout
        ctx.save_for_backward(x if gelu else None)
        out = torch.empty_like(x)
        kernels.activate(gpu, x, gelu, dropout, out=out)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gpu, gelu, dropout = ctx.settings
        d_out = d_out.contiguous()
        d_x = torch.empty_like(d_out)
        kernels.activate(gpu, ctx.saved_tensors[0], gelu, dropout, d_out=d_out, d_x=d_x)
        return None, d_x, None, None
