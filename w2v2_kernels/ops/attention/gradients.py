from typing import Any

import torch
from torch import Tensor

from ...packing import Layout
from ..backend import Gpu, first_order
from ..dropout import Dropout
from . import backward_kernels, kernels


class Attention(torch.autograd.Function):
    """The three gradients are slices of one `[frames, 3, heads, head_size]` tensor, which a fused product can take."""

    @staticmethod
    def forward(
        ctx: Any,
        gpu: Gpu,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        scale: float,
        dropout: Dropout | None,
    ) -> Tensor:
        statistics = query.new_empty(query.shape[1], 2, query.shape[0], dtype=torch.float32)
        out = kernels.attention(gpu, query, key, value, layout, scale, dropout, statistics)
        ctx.settings = gpu, layout, scale, dropout
        ctx.save_for_backward(query, key, value, out, statistics)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gpu, layout, scale, dropout = ctx.settings
        # Hooks on saved tensors, as for offloading, may hand them back with other strides.
        query, key, value, out, statistics = ctx.saved_tensors
        d_operands = backward_kernels.gradients(
            gpu, *kernels.readable(query, key, value), out.contiguous(), statistics.contiguous(), d_out.contiguous(),
            layout, scale, dropout, query_only=not any(ctx.needs_input_grad[2:4]),
        )  # fmt: skip
        return None, *d_operands.unbind(1), None, None, None
