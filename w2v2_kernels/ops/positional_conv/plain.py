from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...packing import Layout
from ..backend import needs_grad
from ..linear.plain import linear
from ..strided_conv.plain import as_image

PATCH_ROWS = 128
"""Frames whose patches, for one group, stay in a CPU's cache."""


def positional_conv(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor | None, magnitude: Tensor | None, gelu: bool, residual: bool
) -> Tensor:
    if not any(layout.lengths):
        return x
    if magnitude is not None:
        weight = torch._weight_norm(weight, magnitude[None, None], 2)
    clips, gap = layout.split(x), weight.shape[2] // 2
    frames, gaps = sum(layout.lengths), len(clips) * gap
    if needs_grad(x, weight, bias):
        convolve = _side_by_side if len(clips) * max(layout.lengths) - frames < gaps else _end_to_end
    else:
        # Patches cost about twice as much per frame, but leave no gaps to compute and no weights to lay out.
        convolve = _by_patches if x.is_cpu and frames < gaps + 2 * gap else _end_to_end
    out = layout.join(convolve(clips, weight, bias))
    if gelu:
        out = F.gelu(out)
    return x + out if residual else out


def _spaced(clips: Sequence[Tensor], taps: int) -> Tensor:
    """One sequence, with enough zeros between the clips that none sees another."""
    gap = clips[0].new_zeros(taps // 2, clips[0].shape[1])
    return torch.cat([gap, *(piece for clip in clips for piece in (clip, gap))])


def _by_patches(clips: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """A product per group, for few frames or short clips."""
    _, group_width, taps = weight.shape
    clip_of_frame = torch.repeat_interleave(torch.tensor([len(clip) for clip in clips], device="cpu"))
    starts = torch.arange(len(clip_of_frame), device="cpu") + taps // 2 * clip_of_frame
    groups: list[Tensor] = []
    for x, filters in zip(_spaced(clips, taps).split(group_width, 1), weight.split(group_width), strict=True):
        patches, filters = x.T.contiguous().unfold(1, taps, 1).transpose(0, 1), filters.flatten(1)
        own_bias = None if bias is None else bias[len(groups) * group_width :][:group_width]
        parts = (patches.index_select(0, some).flatten(1) for some in starts.split(PATCH_ROWS))
        groups.append(torch.cat([linear(part, filters, own_bias, False) for part in parts]))
    return [torch.cat(groups, 1)]


def _end_to_end(clips: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    channels, group_width, taps = weight.shape
    spaced = _spaced(clips, taps)
    if needs_grad(spaced, weight, bias):
        # With channels last, oneDNN's backward pass takes up to twice as long, and for some shapes 100 times.
        out = F.conv1d(spaced.T, weight, bias, groups=channels // group_width).T
    else:
        out = F.conv2d(as_image(spaced[None]), weight[:, :, None], bias, groups=channels // group_width)[0, :, 0].T
    # One split has one gradient, where each slice would have its own of the whole size.
    sizes = [size for clip in clips for size in (len(clip), taps // 2)][:-1]
    return list(out.split([*sizes, len(out) - sum(sizes)])[::2])


def _side_by_side(clips: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """A padded batch, which is less work for clips of nearly one length."""
    channels, group_width, taps = weight.shape
    rows = pad_sequence(list(clips), batch_first=True)
    out = F.conv1d(rows.mT, weight, bias, padding=taps // 2, groups=channels // group_width).mT
    return [row[: len(clip)] for row, clip in zip(out, clips, strict=True)]
