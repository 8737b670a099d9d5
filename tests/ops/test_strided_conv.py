import pytest
import torch
import torch.nn.functional as F

from w2v2_kernels import ops

from ..support.gradients import assert_gradients
from ..support.models import assert_op
from ..support.routes import DTYPES


def check(route, dtype, frames, taps, stride, autocast=False):
    route.require(dtype)
    own = torch.float32 if autocast else dtype
    operands = (
        route.randn(frames, 24, dtype=dtype),
        route.randn(40, 24, taps, dtype=own, scale=0.2),
        route.randn(40, dtype=own),
    )
    assert_gradients(
        lambda x, weight, bias: ops.strided_conv(x, weight.mT, bias, stride, gelu=True),
        lambda x, weight, bias: F.gelu(F.conv1d(x.T, weight, bias, stride)).T,
        *operands,
        dtype=dtype,
        autocast=autocast,
    )
    route.assert_ran("_product", "_activate")


@DTYPES
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_in_each_precision(route, dtype, autocast):
    check(route, dtype, 71, 3, 2, autocast and dtype != torch.float32)


# Frames left over, no overlap, one patch, frames between the patches, and three or more runs of taps.
@pytest.mark.parametrize(
    ("frames", "taps", "stride"), [(20, 3, 2), (21, 2, 2), (3, 3, 2), (21, 2, 3), (20, 5, 2), (9, 4, 1)]
)
@pytest.mark.parametrize("switches_differ", [False, True])
def test_gradients_for_any_taps_and_stride(route, frames, taps, stride, switches_differ):
    torch.backends.cuda.matmul.allow_tf32 = switches_differ
    check(route, torch.float32, frames, taps, stride)


@pytest.mark.parametrize("trained", range(3))
def test_only_what_is_needed_is_saved(triton_route, trained):
    x, weight, bias = operands = [triton_route.randn(*shape) for shape in [(11, 8), (16, 8, 3), (16,)]]
    operands[trained].requires_grad_()
    out = ops.strided_conv(x, weight.mT, bias, 2)
    saved = [one.data_ptr() for one in out.grad_fn.saved_tensors if one is not None]
    assert saved == [[weight.data_ptr()], [x.data_ptr()], []][trained]
    out.mul_(2).sum().backward()

    def stock(*operands):
        return torch.autograd.grad(2 * F.conv1d(operands[0].T, *operands[1:], 2).sum(), operands[trained])[0]

    assert_op(operands[trained].grad, stock, *operands, dtype=torch.float32)


def test_second_derivatives_on_a_cpu():
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(8, 2), (3, 3, 2), (3,)]]
    assert torch.autograd.gradgradcheck(lambda *given: ops.strided_conv(*given, 2, gelu=True), operands)
