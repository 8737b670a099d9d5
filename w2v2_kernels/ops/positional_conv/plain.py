from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ...packing import Layout
from ..strided_conv.plain import as_image


def positional_conv(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor | None, magnitude: Tensor | None, gelu: bool, residual: bool
) -> Tensor:
    if not any(layout.lengths):
        return x
    channels, group_width, taps = weight.shape
    if magnitude is not None:
        weight = torch._weight_norm(weight, magnitude[None, None], 2)
    # One convolution serves all clips, with enough zeros between them that none sees another.
    gap = x.new_zeros(taps // 2, channels)
    spaced = torch.cat([gap, *(piece for clip in layout.split(x) for piece in (clip, gap))])
    out = F.conv2d(as_image(spaced[None]), weight[:, :, None], bias, groups=channels // group_width)[0, :, 0].T
    starts = accumulate((length + len(gap) for length in layout.lengths), initial=0)
    out = layout.join([out[start : start + length] for start, length in zip(starts, layout.lengths, strict=False)])
    if gelu:
        out = F.gelu(out)
    return x + out if residual else out
