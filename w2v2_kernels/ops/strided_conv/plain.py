import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import product_dtype


def strided_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, gelu: bool) -> Tensor:
    taps = weight.shape[1]
    if x.is_cpu and product_dtype(weight) == torch.float32:
        # With channels last oneDNN sums a patch in one long chain, and has three times the reference's rounding error.
        # A sum per tap keeps the model within tolerance.
        span = (len(x) - taps) // stride * stride + 1
        out = _convolve(x[:span], weight[:, :1], bias, stride)
        for tap in range(1, taps):
            out += _convolve(x[tap : tap + span], weight[:, tap : tap + 1], None, stride)
    else:
        out = _convolve(x, weight, bias, stride)
    return torch.ops.aten.gelu_(out) if gelu else out


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    # As an image one pixel high, because only `conv2d` keeps channels last. `conv1d` would transpose twice.
    return F.conv2d(as_image(x[None]), as_image(weight.contiguous()), bias, stride=(1, stride))[0, :, 0].T


def as_image(x: Tensor) -> Tensor:
    """View `[batch, time, channels]` as channels-last `[batch, channels, 1, time]`."""
    return x[:, None].permute(0, 3, 1, 2)
