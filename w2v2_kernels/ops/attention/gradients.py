from typing import Any

import torch
from torch import Tensor

from ...packing import Layout
from ..backend import Gpu, first_order
from ..dropout import Dropout
from . import backward_kernels, kernels
from .bias import RelativeBias


class Attention(torch.autograd.Function):
    """The three gradients are slices of one `[frames, 3, heads, head_size]` tensor, which a fused product can take."""

    @staticmethod
    def forward(
        ctx: Any,
        gpu: Gpu,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        table: Tensor | None,
        gate: Tensor | None,
        layout: Layout,
        scale: float,
        dropout: Dropout | None,
    ) -> Tensor:
        statistics = query.new_empty(query.shape[1], 2, query.shape[0], dtype=torch.float32)
        out = kernels.attention(gpu, query, key, value, layout, scale, dropout, _bias(table, gate), statistics)
        ctx.settings = gpu, layout, scale, dropout
        ctx.save_for_backward(query, key, value, table, gate, out, statistics)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gpu, layout, scale, dropout = ctx.settings
        # Hooks on saved tensors, as for offloading, may hand them back with other strides.
        query, key, value, table, gate, out, statistics = ctx.saved_tensors
        d_operands, d_table, d_gate = backward_kernels.gradients(
            gpu, *kernels.readable(query, key, value), out.contiguous(), statistics.contiguous(), d_out.contiguous(),
            layout, scale, dropout, _bias(table, gate), ctx.needs_input_grad[1:6],
        )  # fmt: skip
        return None, *d_operands.unbind(1), d_table, d_gate, None, None, None


def _bias(table: Tensor | None, gate: Tensor | None) -> RelativeBias | None:
    return None if table is None or gate is None else RelativeBias(table, gate)
