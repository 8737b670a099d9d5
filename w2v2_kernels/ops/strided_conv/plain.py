import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import product_dtype
from ..linear.plain import linear


def strided_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, gelu: bool) -> Tensor:
    taps, float32 = weight.shape[1], product_dtype(weight) == torch.float32
    # Few rows are cheaper to copy than a weight that is still as its module stores it.
    as_stored = x.is_cpu and weight.mT.is_contiguous()
    if as_stored and float32 and len(x) < len(weight):
        out = F.conv1d(x.T.contiguous(), weight.mT, bias, stride).T.contiguous()
    elif x.is_cpu and float32:
        # With channels last oneDNN sums a patch in one long chain, and has three times the reference's rounding error.
        # A sum per tap keeps the model within tolerance.
        span = (len(x) - taps) // stride * stride + 1
        out = _convolve(x[:span], weight[:, :1], bias, stride)
        for tap in range(1, taps):
            out += _convolve(x[tap : tap + span], weight[:, tap : tap + 1], None, stride)
    elif as_stored and len(x) < 2 * stride * len(weight):
        return linear(x.unfold(0, taps, stride).flatten(1), weight.mT.flatten(1), bias, gelu)
    else:
        out = _convolve(x, weight, bias, stride)
    return gelu_of_temporary(out) if gelu else out


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    # As an image one pixel high, because only `conv2d` keeps channels last. `conv1d` would transpose twice.
    return F.conv2d(as_image(x[None]), as_image(weight.contiguous()), bias, stride=(1, stride))[0, :, 0].T


def gelu_of_temporary(x: Tensor) -> Tensor:
    """In place, since a CPU is bound by memory here, unless autograd would have to copy `x` first."""
    return F.gelu(x) if x.requires_grad else torch.ops.aten.gelu_(x)


def laid(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight`, contiguous and in `dtype`, by one copy at most."""
    if weight.dtype == dtype:
        return weight.contiguous()
    return weight.to(dtype, memory_format=torch.contiguous_format)


def patches(x: Tensor, count: int, taps: int, stride: int) -> Tensor:
    """The first `count` patches of contiguous `x`, as a `[count, taps * channels]` view."""
    return x.as_strided((count, taps * x.shape[1]), (stride * x.shape[1], 1))


def as_image(x: Tensor) -> Tensor:
    """View `[batch, time, channels]` as channels-last `[batch, channels, 1, time]`."""
    return x[:, None].permute(0, 3, 1, 2)
