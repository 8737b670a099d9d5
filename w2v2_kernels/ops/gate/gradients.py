"""The backward pass of gate = a (b constant - 1) + 2. Before their sigmoids, a and b have the gradients

    d_a = d_gate (b constant - 1) a (1 - a)         d_b = d_gate a constant b (1 - b)

Only the operands are kept. A program walks over blocks of frames of one head, sums their shares of the parameters'
gradients in registers, and writes those once, as one row for a second launch to add up.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Gpu, first_order
from ..launch import Kernel, cdiv, power_of_two
from . import kernels
from .kernels import folded, sigmoid_of


class RelativeGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gpu: Gpu, *operands: Tensor) -> Tensor:
        ctx.gpu = gpu
        ctx.save_for_backward(*operands)
        return kernels.relative_gate(gpu, *operands)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, constant = ctx.saved_tensors
        needs_x, *needs_parameters = ctx.needs_input_grad[1:]
        (frames, heads), head = d_out.shape, weight.shape[1]
        settings = tiles(head)
        grid = heads, min(cdiv(frames, settings["BLOCK_M"]), cdiv(4 * ctx.gpu.multiprocessors, heads))
        sizes = [8 * head, 8, heads]
        d_x = x.new_empty(x.shape) if needs_x else None
        shares = x.new_empty(heads * grid[1], sum(sizes), dtype=torch.float32) if any(needs_parameters) else None
        _relative_gate_backward(
            ctx.gpu, grid, x=x.contiguous(), weight=weight.contiguous(), bias=bias.contiguous(),
            constant=constant.contiguous(), d_out=d_out.contiguous(), d_x=d_x, shares=shares, frames=frames,
            HEADS=heads, HEAD=head, BLOCK_HEADS=power_of_two(heads), **settings,
        )  # fmt: skip
        if shares is None:
            return None, d_x, None, None, None
        d_weight, d_bias, d_constant = shares.sum(0).split(sizes)
        return None, d_x, d_weight.view(weight.shape), d_bias, d_constant.view(constant.shape)


def tiles(head: int) -> dict[str, int]:
    # Half of the forward pass's values a thread, since there are two running sums.
    return kernels.tiles(head) | {"num_warps": 8}


@Kernel
def _relative_gate_backward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    constant: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    shares: tl.tensor,
    frames: tl.int32,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    head, program = tl.program_id(0), tl.program_id(1)
    channel = tl.arange(0, BLOCK_N)[None, :]
    layer_a, layer_b = folded(weight, bias, 0, HEAD, BLOCK_N), folded(weight, bias, 4, HEAD, BLOCK_N)
    factor = tl.load(constant + head).to(tl.float32)
    d_factor = tl.zeros((BLOCK_M, 1), tl.float32)
    d_layer_a = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), d_factor
    d_layer_b = d_layer_a

    for first in range(program * BLOCK_M, frames, tl.num_programs(1) * BLOCK_M):
        frame = first + tl.arange(0, BLOCK_M)[:, None]
        row, inside = frame.to(tl.int64) * HEADS + head, (frame < frames) & (channel < HEAD)
        slope = tl.load(d_out + row, frame < frames, other=0.0)
        values = tl.load(x + row * HEAD + channel, inside, other=0.0).to(tl.float32)
        a, b = sigmoid_of(values, layer_a), sigmoid_of(values, layer_b)
        d_a, d_b = slope * (b * factor - 1) * a * (1 - a), slope * a * factor * b * (1 - b)
        if d_x is not None:
            tl.store(d_x + row * HEAD + channel, d_a * layer_a[0] + d_b * layer_b[0], inside)
        d_layer_a = d_layer_a[0] + d_a * values, d_layer_a[1] + d_a
        d_layer_b = d_layer_b[0] + d_b * values, d_layer_b[1] + d_b
        d_factor += slope * a * b

    if shares is not None:
        shares += (program * HEADS + head) * (8 * HEAD + 8 + HEADS)
        _store_unfolded(shares, d_layer_a, 0, HEAD)
        _store_unfolded(shares, d_layer_b, 4, HEAD)
        heads = tl.arange(0, BLOCK_HEADS)
        tl.store(shares + 8 * HEAD + 8 + heads, tl.where(heads == head, tl.sum(d_factor), 0.0), heads < HEADS)


@triton.jit
def _store_unfolded(shares: tl.tensor, d_layer: tl.tuple, FIRST: tl.constexpr, HEAD: tl.constexpr) -> None:
    """Four outputs that were summed have the same gradients."""
    output, channel = FIRST + tl.arange(0, 4)[:, None], tl.arange(0, d_layer[0].shape[1])[None, :]
    tl.store(shares + output * HEAD + channel, tl.sum(d_layer[0], 0, keep_dims=True), channel < HEAD)
    tl.store(shares + 8 * HEAD + output, tl.sum(d_layer[1]))
