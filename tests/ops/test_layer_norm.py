import pytest
import torch.nn.functional as F

from w2v2_kernels import ops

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
