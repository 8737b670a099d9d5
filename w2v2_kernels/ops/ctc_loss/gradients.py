"""d_logits[frame, token] = d_loss (softmax[frame, token] - the share of paths that emit the token on that frame)

A state's share is alpha times beta over the frame's sum of those, so that rounding which all states have in common
cancels. For a frame's best token both terms are near 1 in a trained model, so it takes their complements instead.

One program takes `FRAMES` frames of a clip. It writes the whole vocabulary as if it had no labels, and then writes
again the tokens that are labels. Equal labels are summed by a product with a matrix of ones and zeros, whose order is
fixed. Its columns are the vocabulary or the clip's labels, whichever are fewer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Gpu, first_order
from ..launch import Kernel, cdiv, power_of_two
from . import kernels
from .kernels import divisor, unpack
from .labels import Targets
from .lattice import read_clip, read_labels

FRAMES = 16


class CTCLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        gpu: Gpu,
        logits: Tensor,
        frames: tuple[int, ...],
        targets: Targets,
        blank: int,
        reduction: str,
        zero_infinity: bool,
    ) -> Tensor:
        loss, trace, span = kernels.forward(gpu, logits, frames, targets, blank, reduction, zero_infinity, keep=True)
        ctx.settings = gpu, len(frames), span, blank, reduction, zero_infinity
        ctx.save_for_backward(logits, *trace)
        return loss

    @staticmethod
    @first_order
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gpu, clips, span, blank, reduction, zero_infinity = ctx.settings
        logits, table, norms, cells, powers = ctx.saved_tensors
        d_logits, tokens = torch.empty_like(logits), logits.shape[-1]
        _ctc_gradient(
            gpu, (clips * cdiv(span, FRAMES),), logits=logits, norms=norms, table=table, cells=cells, powers=powers,
            d_loss=d_loss, d_logits=d_logits, d_loss_stride=d_loss.stride(0) if d_loss.dim() else 0, clips=clips,
            blank=blank, mean=int(reduction == "mean"), zero_infinity=int(zero_infinity), TOKENS=tokens, FRAMES=FRAMES,
            PLACES=32, COLUMNS=64, BLOCK_N=min(power_of_two(tokens, 16), 256), num_warps=4, num_stages=1,
        )  # fmt: skip
        return None, d_logits, None, None, None, None, None


@Kernel
def _ctc_gradient(
    logits: tl.tensor,
    norms: tl.tensor,
    table: tl.tensor,
    cells: tl.tensor,
    powers: tl.tensor,
    d_loss: tl.tensor,
    d_logits: tl.tensor,
    d_loss_stride: tl.int32,
    clips: tl.int32,
    blank: tl.int32,
    mean: tl.int32,
    zero_infinity: tl.int32,
    TOKENS: tl.constexpr,
    FRAMES: tl.constexpr,
    PLACES: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    clip, first_frame = tl.program_id(0) % clips, tl.program_id(0) // clips * FRAMES
    start, frames, span, labels, count, cell = read_clip(table, clip)
    if first_frame >= span:
        return
    power = tl.load(powers + clip)
    # A loss that was zeroed is all padding.
    frames = tl.where((power == -float("inf")) & (zero_infinity != 0), 0, frames)
    scale = tl.load(d_loss + clip.to(tl.int64) * d_loss_stride) / divisor(mean, count, clips)
    scale = tl.where(power > -float("inf"), scale, float("nan"))

    frame = first_frame + tl.arange(0, FRAMES)[:, None]
    real, row = frame < frames, start + frame
    peak, rest = tl.load(norms + 3 * row, real, other=0.0), tl.load(norms + 3 * row + 1, real, other=0.0)
    best = tl.load(norms + 3 * row + 2, real, other=0.0).to(tl.int32)
    logits, d_logits = logits + row * TOKENS, d_logits + row * TOKENS
    places = count + 1
    cells += 4 * (cell + frame.to(tl.int64) * places)
    busy = first_frame < frames

    on_blanks = tl.zeros((FRAMES, PLACES), tl.float32)
    on_labels, off_best = on_blanks, on_blanks
    for first in range(0, tl.where(busy, places, 0), PLACES):
        place = first + tl.arange(0, PLACES)[None, :]
        on_blanks += _paths(cells, places, places, place, real, power)
        paths = _paths(cells + places, places, count, place, real, power)
        on_labels += paths
        off_best += tl.where(read_labels(labels, count, place, False) == best, 0.0, paths)
    on_blank = tl.sum(on_blanks, 1)[:, None]
    on_frame = on_blank + tl.sum(on_labels, 1)[:, None]
    on_rest = tl.sum(off_best, 1)[:, None] + tl.where(best == blank, 0.0, on_blank)
    total = 1 + rest
    best_slope = on_rest / on_frame - rest / total

    for first in range(0, TOKENS, BLOCK_N):
        token = first + tl.arange(0, BLOCK_N)[None, :]
        share = tl.where(token == blank, on_blank / on_frame, 0.0)
        slope = _softmax(logits + token, real & (token < TOKENS), peak, total) - share
        slope = scale * tl.where(token == best, best_slope, slope)
        tl.store(d_logits + token, tl.where(real, slope, 0.0), (frame < span) & (token < TOKENS))
    # Other threads now write over some of those values.
    tl.debug_barrier()

    for first_column in range(0, tl.where(busy, tl.minimum(count, TOKENS), 0), COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        wanted = tl.where(count < TOKENS, read_labels(labels, count, column, False), column)
        on_token = tl.zeros((FRAMES, COLUMNS), tl.float32)
        for first in range(0, count, PLACES):
            index = first + tl.arange(0, PLACES)
            same = read_labels(labels, count, index[:, None], False) == wanted
            on_places = _paths(cells + places, places, count, index[None, :], real, power)
            on_token = tl.dot(on_places, same.to(tl.float32), on_token, input_precision="ieee")
        # Columns with the same token write the same bits.
        inside = real & (wanted >= 0) & (wanted < TOKENS) & (wanted != blank) & (wanted != best)
        slopes = scale * (_softmax(logits + wanted, inside, peak, total) - on_token / on_frame)
        tl.store(d_logits + wanted, slopes, inside)


@triton.jit
def _paths(
    alphas: tl.tensor, places: tl.tensor, states: tl.tensor, place: tl.tensor, real: tl.tensor, power: tl.tensor
) -> tl.tensor:
    """The probability of the paths through each of the `states` blanks or labels, over `2**power`."""
    inside = real & (place < states)
    alpha_mass, alpha_power = unpack(tl.load(alphas + place, inside, other=0))
    beta_mass, beta_power = unpack(tl.load(alphas + 2 * places + (states - 1 - place), inside, other=0))
    return tl.where(inside, alpha_mass * beta_mass * tl.exp2(alpha_power - power + beta_power), 0.0)


@triton.jit
def _softmax(logits: tl.tensor, inside: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.exp(tl.load(logits, inside, other=-float("inf")).to(tl.float32) - peak) / total
