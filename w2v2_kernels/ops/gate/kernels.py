"""gate = a (b constant - 1) + 2, with a and b the sigmoids of two linear functions of one head of a frame.

Each function is the sum of four of the layer's eight outputs, so the weights are summed first. One pass, in float32: a
program takes `BLOCK_M` frames of one head.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..launch import Kernel, cdiv, power_of_two


@functools.cache
def tiles(head: int) -> dict[str, int]:
    width = power_of_two(head)
    return {"BLOCK_M": max(1, 4096 // width), "BLOCK_N": width, "num_warps": 4, "num_stages": 1}


def relative_gate(gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor, constant: Tensor) -> Tensor:
    frames, heads, head = x.shape[0], constant.numel(), weight.shape[1]
    out = x.new_empty(frames, heads, dtype=torch.float32)
    settings = tiles(head)
    _relative_gate(
        gpu, (cdiv(frames, settings["BLOCK_M"]) * heads,), x=x.contiguous(), weight=weight.contiguous(),
        bias=bias.contiguous(), constant=constant.contiguous(), out=out, frames=frames, HEADS=heads, HEAD=head,
        **settings,
    )  # fmt: skip
    return out


@Kernel
def _relative_gate(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    constant: tl.tensor,
    out: tl.tensor,
    frames: tl.int32,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    head = tl.program_id(0) % HEADS
    frame = tl.program_id(0) // HEADS * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row, channel = frame.to(tl.int64) * HEADS + head, tl.arange(0, BLOCK_N)[None, :]
    values = tl.load(x + row * HEAD + channel, (frame < frames) & (channel < HEAD), other=0.0).to(tl.float32)
    a = sigmoid_of(values, folded(weight, bias, 0, HEAD, BLOCK_N))
    b = sigmoid_of(values, folded(weight, bias, 4, HEAD, BLOCK_N))
    tl.store(out + row, a * (b * tl.load(constant + head).to(tl.float32) - 1) + 2, frame < frames)


@triton.jit
def folded(
    weight: tl.tensor, bias: tl.tensor, FIRST: tl.constexpr, HEAD: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The weights and the bias of the sum of four outputs."""
    channel = tl.arange(0, BLOCK_N)[None, :]
    weights, shift = tl.zeros(channel.shape, tl.float32), 0.0
    for output in tl.static_range(FIRST, FIRST + 4):
        weights += tl.load(weight + output * HEAD + channel, channel < HEAD, other=0.0).to(tl.float32)
        shift += tl.load(bias + output).to(tl.float32)
    return weights, shift


@triton.jit
def sigmoid_of(values: tl.tensor, layer: tl.tuple) -> tl.tensor:
    return tl.sigmoid(tl.sum(values * layer[0], 1, keep_dims=True) + layer[1])
