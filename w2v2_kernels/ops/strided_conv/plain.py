import torch.nn.functional as F
from torch import Tensor


def strided_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, gelu: bool) -> Tensor:
    # As an image one pixel high, because only `conv2d` keeps channels last. `conv1d` would transpose twice.
    out = F.conv2d(as_image(x[None]), as_image(weight), bias, stride=(1, stride))[0, :, 0].T
    return F.gelu(out) if gelu else out


def as_image(x: Tensor) -> Tensor:
    """View `[batch, time, channels]` as channels-last `[batch, channels, 1, time]`."""
    return x[:, None].permute(0, 3, 1, 2)
