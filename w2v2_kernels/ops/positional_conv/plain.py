from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...packing import Layout
from ..backend import needs_grad
from ..strided_conv.plain import as_image

LAYING_FRAMES = 256
"""With channels last a CPU convolves twice as fast, but first lays the weights out, which takes as long as these do."""


def positional_conv(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor | None, magnitude: Tensor | None, gelu: bool, residual: bool
) -> Tensor:
    if not any(layout.lengths):
        return x
    if magnitude is not None:
        weight = torch._weight_norm(weight, magnitude[None, None], 2)
    clips, gap = layout.split(x), weight.shape[2] // 2
    rectangle, sequence = len(clips) * max(layout.lengths), sum(layout.lengths) + len(clips) * gap
    if needs_grad(x, weight, bias):
        convolve = _side_by_side if rectangle < sequence else _end_to_end
    else:
        convolve = _side_by_side if x.is_cpu and rectangle < sequence // 2 + LAYING_FRAMES else _end_to_end
    out = layout.join(convolve(clips, weight, bias))
    if gelu:
        out = F.gelu(out)
    return x + out if residual else out


def _end_to_end(clips: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """One sequence, with enough zeros between the clips that none sees another."""
    channels, group_width, taps = weight.shape
    gap = clips[0].new_zeros(taps // 2, channels)
    spaced = torch.cat([gap, *(piece for clip in clips for piece in (clip, gap))])
    if needs_grad(spaced, weight, bias):
        # With channels last, oneDNN's backward pass takes up to twice as long, and for some shapes 100 times.
        out = F.conv1d(spaced.T, weight, bias, groups=channels // group_width).T
    else:
        out = F.conv2d(as_image(spaced[None]), weight[:, :, None], bias, groups=channels // group_width)[0, :, 0].T
    # One split has one gradient, where each slice would have its own of the whole size.
    sizes = [size for clip in clips for size in (len(clip), len(gap))][:-1]
    return list(out.split([*sizes, len(out) - sum(sizes)])[::2])


def _side_by_side(clips: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """A padded batch, which is less work for few frames, or for short clips of nearly one length."""
    channels, group_width, taps = weight.shape
    rows = pad_sequence(list(clips), batch_first=True)
    out = F.conv1d(rows.mT, weight, bias, padding=taps // 2, groups=channels // group_width).mT
    return [row[: len(clip)] for row, clip in zip(out, clips, strict=True)]
