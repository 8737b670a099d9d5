"""The grouped positional convolution, with weight norm, GELU and the residual."""

import torch
from torch import Tensor

from ...packing import Layout, is_traced
from .. import backend
from . import plain


def positional_conv(
    x: Tensor,
    layout: Layout,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    magnitude: Tensor | None = None,
    gelu: bool = True,
    residual: bool = True,
) -> Tensor:
    """`x + gelu(conv(x) + bias)` for packed `x`. Frame t reads from `t - taps // 2` on, and zeros past its own clip.

    Args:
        weight: `[channels, channels / groups, taps]`.
        magnitude: Weight norm's g, one value per tap. `weight` is then its direction v.
    """
    if x.dim() != 2 or weight.dim() != 3 or weight.shape[0] != x.shape[1] or x.shape[1] % weight.shape[1]:
        raise ValueError(
            f"expected x [frames, channels] and weight [channels, channels / groups, taps], "
            f"not {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    layout.check(x)
    magnitude = None if magnitude is None else magnitude.flatten().contiguous()
    backend.check_vectors(weight.shape[0], bias=bias)
    backend.check_vectors(weight.shape[2], magnitude=magnitude)
    if is_traced():
        flat = x, weight, residual, bias, magnitude, gelu, *layout.tables()
        return torch.ops.w2v2_kernels.positional_conv(*flat, backend.autocast_dtype(weight))
    gpu = backend.choose(x, weight, bias, magnitude)
    if isinstance(gpu, str):
        return plain.positional_conv(x, layout, weight, bias, magnitude, gelu, residual)
    from . import kernels

    training = backend.needs_grad(x, weight, bias, magnitude)
    plan = kernels.Plan(gpu, layout, weight, training=training)
    if not training:
        return kernels.positional_conv(plan, x, weight, bias, magnitude, gelu, residual)[0]
    from .gradients import PositionalConv

    return PositionalConv.apply(plan, x, weight, bias, magnitude, gelu, residual)
