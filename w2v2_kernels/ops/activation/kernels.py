"""out = dropout(gelu(x)) and d_x = dropout(d_out) gelu'(x), either or both, over `[frames, channels]`.

Both at once is how a feed-forward block's backward pass gets back the activations that it did not keep.
"""

import triton.language as tl
from torch import Tensor

from ..backend import Gpu
from ..dropout import Dropout, dropout_arguments
from ..launch import Kernel, cdiv, power_of_two
from ..primitives import drop, gelu, gelu_slope

TILE = 2048
"""Values per program: two 16-byte loads a thread in half precision."""


def activate(
    gpu: Gpu,
    x: Tensor | None,
    gelu: bool,
    dropout: Dropout | None,
    *,
    out: Tensor | None = None,
    d_out: Tensor | None = None,
    d_x: Tensor | None = None,
) -> None:
    """All are contiguous. `d_x` may be `d_out`, and without GELU it needs no `x`."""
    like = d_x if out is None else out
    assert like is not None
    frames, channels = like.shape
    width = min(power_of_two(channels), 256)
    _activate(
        gpu, (cdiv(frames, TILE // width) * cdiv(channels, width),), x=x, out=out, d_out=d_out, d_x=d_x, frames=frames,
        **dropout_arguments(dropout, like), CHANNELS=channels, GELU=gelu, BLOCK_M=TILE // width, BLOCK_N=width,
        num_warps=4, num_stages=1,
    )  # fmt: skip


@Kernel
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    seed: tl.tensor,
    site: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    frames: tl.int32,
    CHANNELS: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (CHANNELS + BLOCK_N - 1) // BLOCK_N
    frame = tl.program_id(0) // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (frame < frames) & (channel < CHANNELS)
    at = frame.to(tl.int64) * CHANNELS + channel
    if x is not None:
        values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if d_x is not None:
        slope = tl.load(d_out + at, inside, other=0.0).to(tl.float32)
        if GELU:
            # A frame that straddles two clips has no gradient, and must not pass one clip's NaN to the other.
            slope = tl.where(slope == 0, 0.0, slope * gelu_slope(values, x.dtype.element_ty))
        tl.store(d_x + at, drop(slope, frame, channel, seed, site, threshold, gain), inside)
    if out is not None:
        if GELU:
            values = gelu(values, x.dtype.element_ty)
        tl.store(out + at, drop(values, frame, channel, seed, site, threshold, gain), inside)
