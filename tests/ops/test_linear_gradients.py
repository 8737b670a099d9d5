import pytest
import torch
import torch.nn.functional as F

from w2v2_kernels import Layout, ops

from ..support.gradients import PRECISIONS, assert_gradients, mask


def operands(route, dtype, autocast, *shapes):
    route.require(dtype)
    return [route.randn(*shape, dtype=torch.float32 if autocast else dtype, scale=0.4) for shape in shapes]


@PRECISIONS
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_linear(route, dtype, autocast, gelu, bias):
    assert_gradients(
        lambda *a: ops.linear(*a, gelu=gelu),
        lambda *a: F.gelu(F.linear(*a)) if gelu else F.linear(*a),
        *operands(route, dtype, autocast, (37, 24), (40, 24), *[(40,)] * bias),
        dtype=dtype,
        autocast=autocast,
    )


@PRECISIONS
def test_three_projections(route, dtype, autocast):
    assert_gradients(
        lambda x, *p: ops.qkv_linear(x, p[:3], p[3:]),
        lambda x, *p: [F.linear(x, weight, bias) for weight, bias in zip(p[:3], p[3:], strict=True)],
        *operands(route, dtype, autocast, (37, 24), *[(16, 24)] * 3, *[(16,)] * 3),
        dtype=dtype,
        autocast=autocast,
    )


def test_attention_hands_the_projections_one_matrix(triton_route, monkeypatch):
    x, *weights = (one.requires_grad_() for one in operands(triton_route, torch.float16, False, *[(32, 32)] * 4))
    heads = [part.unflatten(1, (2, 16)) for part in ops.qkv_linear(x, weights, [None] * 3)]
    loss = ops.attention(*heads, Layout([32], triton_route.device)).sum()
    monkeypatch.setattr(torch, "cat", lambda *_: pytest.fail("the gradients were copied"))
    loss.backward()
    assert all(weight.grad.any() for weight in weights)


@PRECISIONS
@pytest.mark.parametrize("rate", [0, 0.25])
def test_feed_forward(route, dtype, autocast, rate):
    dropout = ops.Draws(route.device)(rate)
    kept = mask(dropout, 37, 72) if rate else 1
    assert_gradients(
        lambda x, *p: ops.feed_forward(x, p[::2], p[1::2], dropout=dropout),
        lambda x, *p: F.linear(F.gelu(F.linear(x, *p[:2])) * kept / (1 - rate), *p[2:]),
        *operands(route, dtype, autocast, (37, 24), (72, 24), (72,), (24, 72), (24,)),
        dtype=dtype,
        autocast=autocast,
    )
    route.assert_ran("_activate")


@pytest.mark.parametrize("trained", range(5))
def test_frozen_operands_leave_the_others_right(triton_route, trained):
    fixed = operands(triton_route, torch.float32, False, (9, 16), (16, 16), (16,), (16, 16), (16,))

    def both(linear, feed_forward):
        def run(one):
            x, *p = (one if index == trained else other.to(one.dtype) for index, other in enumerate(fixed))
            return linear(linear(x, *p[:2]), *p[2:]) + feed_forward(x, p)

        return run

    assert_gradients(
        both(ops.linear, lambda x, p: ops.feed_forward(x, p[::2], p[1::2])),
        both(F.linear, lambda x, p: F.linear(F.gelu(F.linear(x, *p[:2])), *p[2:])),
        fixed[trained],
        dtype=torch.float32,
    )


def test_a_second_layer_that_does_not_fit_is_refused(triton_route):
    x, *parameters = operands(triton_route, torch.float32, False, (9, 32), (48, 32), (48,), (32, 40), (32,))
    with pytest.raises(ValueError, match=r"\(9, 48\), \(32, 40\)"):
        ops.feed_forward(x.requires_grad_(), parameters[::2], parameters[1::2])
