import pytest
import torch
import torch.nn.functional as F

from w2v2_kernels import ops
from w2v2_kernels.parity import relative_error

from ..support.models import assert_op
from ..support.routes import DTYPES


def test_long_rows_on_the_cpu_are_summed_as_accurately_as_stocks():
    x, weight = torch.randn(50, 4096), torch.randn(1024, 4096)
    assert_op(ops.linear(x, weight), F.linear, x, weight, dtype=torch.float32)


def gelu_linear(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


@DTYPES
@pytest.mark.parametrize(
    ("frames", "inputs", "outputs"),
    [
        (1, 64, 64),
        (131, 200, 72),  # No size is a multiple of a tile.
        (70, 33, 21),  # Rows that are not aligned to 16 bytes.
    ],
)
def test_linear_with_gelu(route, dtype, frames, inputs, outputs):
    x, bias = route.randn(frames, inputs, dtype=dtype), route.randn(outputs, dtype=dtype)
    weight = route.randn(outputs, inputs, dtype=dtype, scale=2 * inputs**-0.5)
    assert_op(ops.linear(x, weight, bias, gelu=True), gelu_linear, x, weight, bias, dtype=dtype)
    route.assert_ran("_product")


@DTYPES
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("frames", [5, 1100], ids=["small tiles", "several large tiles per program"])
@pytest.mark.parametrize("biased", [True, False])
def test_qkv_is_one_launch(triton_route, dtype, capability, frames, biased):
    route = triton_route
    route.require(dtype)
    route.pretend(capability, multiprocessors=15)
    x = route.randn(frames, 72, dtype=dtype)
    weights = [route.randn(136, 72, dtype=dtype) for _ in "qkv"]
    biases = [route.randn(136, dtype=dtype) if biased else None for _ in "qkv"]
    found = ops.qkv_linear(x, weights, biases)
    assert_op(found, lambda x, w, b: list(map(F.linear, [x] * 3, w, b)), x, weights, biases, dtype=dtype)
    [(_, launch)] = route.launches
    assert launch["TMA"] == (capability == 90 and frames > 5 and dtype != torch.float32)


@DTYPES
def test_weights_at_odd_addresses_and_strided_inputs(route, dtype):
    x = route.randn(64, 700, dtype=dtype).T
    weight = route.randn(1 + 256 * 64, dtype=dtype)[1:].view(256, 64)
    bias = route.randn(512, dtype=dtype)[::2]
    assert_op(ops.linear(x, weight, bias, gelu=True), gelu_linear, x, weight, bias, dtype=dtype)
    route.assert_ran("_product")


def test_half_precision_gelu_is_within_rounding_everywhere(triton_route):
    x = torch.cat([torch.linspace(-12, 12, 4090), torch.tensor([-6e4, -300, -30, 30, 300, 6e4])]).view(-1, 16)
    x = x.to(triton_route.device, torch.float16)
    found = ops.linear(x, torch.eye(16).to(x), gelu=True)
    torch.testing.assert_close(found.double(), F.gelu(x.double()), rtol=2**-11, atol=5e-5)


def test_tf32_follows_the_switch_and_rounds(triton_route):
    x, weight = triton_route.randn(64, 256), triton_route.randn(64, 256)
    exact = gelu_linear(x.double(), weight.double(), None)
    assert relative_error(ops.linear(x, weight, gelu=True), exact) < 1e-6
    torch.backends.cuda.matmul.allow_tf32 = True
    # Rounded operands give 3e-4, and truncated ones 8e-4.
    assert 1e-4 < relative_error(ops.linear(x, weight, gelu=True), exact) < 4e-4


@DTYPES
@pytest.mark.parametrize(("frames", "taps", "stride"), [(3, 3, 2), (1400, 3, 2), (301, 2, 2), (100, 2, 3)])
def test_strided_conv(route, dtype, frames, taps, stride):
    x, bias = route.randn(frames, 24, dtype=dtype), route.randn(40, dtype=dtype)
    weight = route.randn(40, 24, taps, dtype=dtype, scale=0.2)
    found = ops.strided_conv(x, weight.mT, bias, stride, gelu=True)
    assert_op(found, lambda x, w, b: F.gelu(F.conv1d(x.T, w, b, stride)).T, x, weight, bias, dtype=dtype)
    route.assert_ran("_product")


@pytest.mark.parametrize(("frames", "tma"), [(802, True), (801, False)], ids=["whole strides", "half a stride over"])
def test_tma_is_given_no_overlapping_rows_and_nothing_past_the_input(triton_route, frames, tma):
    triton_route.pretend(capability=90, multiprocessors=4)
    x, weight = triton_route.randn(frames, 64, dtype=torch.float16), triton_route.randn(40, 64, 3, dtype=torch.float16)
    found = ops.strided_conv(x, weight.mT, None, 2)
    assert_op(found, lambda x, w: F.conv1d(x.T, w, stride=2).T, x, weight, dtype=torch.float16)
    [(_, launch)] = triton_route.launches
    assert launch["TMA"] == tma
    if tma:
        assert (list(launch["x"].shape), list(launch["x"].strides)) == ([401, 128], [128, 1])


def test_shapes_are_checked():
    with pytest.raises(ValueError, match=r"weight \[out, in\]"):
        ops.linear(torch.ones(2, 3), torch.ones(4, 5))
    with pytest.raises(ValueError, match="bias must have shape"):
        ops.linear(torch.ones(2, 3), torch.ones(4, 3), torch.ones(3))
    with pytest.raises(ValueError, match="frames >= taps"):
        ops.strided_conv(torch.ones(2, 4), torch.ones(4, 3, 4), None, 2)
