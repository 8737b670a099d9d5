import pytest
import torch
import torch.nn.functional as F

from w2v2_kernels import ops

from ..support.gradients import assert_gradients, mask
from ..support.models import assert_op
from ..support.routes import DTYPES


def stock(x, weight, bias):
    return F.layer_norm(x, x.shape[1:], weight, bias)


@DTYPES
@pytest.mark.parametrize("channels", [20, 512, 768, 1920])
def test_each_fusion(route, dtype, channels):
    # A mean far above the spread is what a one-pass variance gets wrong.
    x, residual = route.randn(13, channels, dtype=dtype) + 30, route.randn(channels, 13, dtype=dtype).T
    weight, bias = route.randn(2, channels, dtype=dtype)
    norm, operands = ops.Norm(weight, bias), (x, residual, weight, bias)

    assert_op(ops.layer_norm(x, norm), stock, x, weight, bias, dtype=dtype)
    assert_op(ops.layer_norm(x, norm, gelu=True), lambda *a: F.gelu(stock(*a)), x, weight, bias, dtype=dtype)
    assert_op(ops.layer_norm(x, norm, residual), lambda x, r, *a: stock(x + r, *a), *operands, dtype=dtype)
    found = ops.add_layer_norm(x, norm, residual)
    assert found[0].equal(x + residual)
    assert_op(found[1], lambda x, r, *a: stock(x + r, *a), *operands, dtype=dtype)
    route.assert_ran("_layer_norm")


@DTYPES
@pytest.mark.parametrize(("frames", "channels"), [(13, 20), (61, 768)])  # The second takes several turns of a program.
@pytest.mark.parametrize("fusion", ["none", "gelu", "residual", "dropout", "both results", "the sum alone"])
def test_gradients(route, dtype, frames, channels, fusion):
    x, residual = route.randn(frames, channels, dtype=dtype) + 3, route.randn(channels, frames, dtype=dtype).T
    dropout = ops.Draws(route.device)(0.5 * (fusion != "residual"))
    factor = 2 * mask(dropout, frames, channels) if dropout else 1

    def ours(x, weight, bias, residual=None):
        if residual is None:
            return ops.layer_norm(x, ops.Norm(weight, bias), gelu=fusion == "gelu")
        if fusion in ("residual", "dropout"):
            return ops.layer_norm(x, ops.Norm(weight, bias), residual, dropout=dropout)
        total, out = ops.add_layer_norm(x, ops.Norm(weight, bias), residual, dropout=dropout)
        return (total, out) if fusion == "both results" else total + 0 * (weight + bias)

    def theirs(x, weight, bias, residual=None):
        total = x if residual is None else x + residual * factor
        out = stock(total, weight, bias)
        results = {"gelu": F.gelu(out), "both results": (total, out), "the sum alone": total + 0 * (weight + bias)}
        return results.get(fusion, out)

    operands = x, *route.randn(2, channels, dtype=dtype), *[residual] * (fusion not in ("none", "gelu"))
    assert_gradients(ours, theirs, *operands, dtype=dtype)
    route.assert_ran("_layer_norm_backward")


def test_a_half_precision_update_to_a_float32_stream(route):
    assert_gradients(
        lambda x, update, *norm: ops.layer_norm(x, ops.Norm(*norm), update),
        lambda x, update, *norm: stock(x + update, *norm),
        *(route.randn(9, 40), route.randn(9, 40, dtype=torch.float16), *route.randn(2, 40)),
        dtype=torch.float32,
    )


def test_a_frame_with_no_gradient_keeps_its_nan_to_itself(triton_route):
    x, weight = triton_route.randn(3, 16), triton_route.randn(16).requires_grad_()
    x[1] = torch.nan
    ops.layer_norm(x.requires_grad_(), ops.Norm(weight, weight), gelu=True)[::2].sum().backward()
    assert not x.grad[1].any() and x.grad.isfinite().all() and weight.grad.isfinite().all()
