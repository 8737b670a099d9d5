from functools import partial

import pytest
import torch
import torch.nn.functional as F

from w2v2_kernels import Layout, ops
from w2v2_kernels.packing import Capacity

from ..support.gradients import assert_gradients, mask, with_gradients
from ..support.models import assert_op
from ..support.routes import DTYPES

LENGTHS = [1, 129, 0, 64, 63, 200]  # Either side of a tile's edge.
KERNELS = ("_attention", "_attention_d_query", "_attention_d_key_value")


def sdpa_per_clip(lengths, keys=None):
    def run(*operands):
        clips = zip(
            *(operand.transpose(0, 1)[None].split(lengths, 2) for operand in operands), keys or lengths, strict=True
        )
        out = [F.scaled_dot_product_attention(q, k[:, :, :n], v[:, :, :n]) for q, k, v, n in clips if n]
        return torch.cat(out, 2)[0].transpose(0, 1)

    return run


def masked_per_clip(lengths, dropout):
    """SDPA takes no dropout mask, so this is eager attention."""

    def run(query, key, value):
        frames, heads, head = query.shape
        kept = mask(dropout, frames * heads, max(lengths)).unflatten(0, (frames, heads))
        out = []
        for q, k, v, m in zip(
            *(one.transpose(0, 1).split(lengths, 1) for one in (query, key, value, kept)), strict=True
        ):
            weights = (q @ k.mT * head**-0.5).softmax(-1)
            out.append(weights * m[..., : k.shape[1]] / (1 - dropout.rate) @ v)
        return torch.cat(out, 1).transpose(0, 1)

    return run


@DTYPES
@pytest.mark.parametrize("head", [64, 80, 120, 12])
def test_each_clip_attends_to_itself(route, dtype, head):
    qkv = route.randn(sum(LENGTHS), 3, 2, head, dtype=dtype).unbind(1)
    assert_op(ops.attention(*qkv, Layout(LENGTHS, route.device)), sdpa_per_clip(LENGTHS), *qkv, dtype=dtype)
    route.assert_ran("_attention")


@DTYPES
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_as_large_as_the_real_checkpoint_has(route, dtype, sign):
    query, key, value = route.randn(3, 150, 2, 64, dtype=dtype)
    query[..., 0], key[..., 0] = 400, sign * 400  # Adds 20,000 to every score.
    found = ops.attention(query, key, value, Layout([70, 80], route.device))
    assert_op(found, sdpa_per_clip([70, 80]), query, key, value, dtype=dtype)


def test_nan_stays_in_its_clip(route):
    qkv, layout = route.randn(3, 90, 1, 80, dtype=torch.float16), Layout([30, 30, 30], route.device)
    clean = ops.attention(*qkv, layout)
    qkv[:, 30:60] = torch.nan
    found = ops.attention(*qkv, layout)
    assert found[:30].equal(clean[:30]) and found[60:].equal(clean[60:])


@DTYPES
def test_padded_rows_are_queries_but_not_keys(route, dtype):
    qkv = route.randn(3, 3 * 140, 1, 16, dtype=dtype)
    found = ops.attention(*qkv, Layout([140] * 3, route.device, keys=[140, 5, 0]))
    assert_op(found[:280], sdpa_per_clip([140] * 2, [140, 5]), *qkv[:, :280], dtype=dtype)
    assert not found[280:].any()


def test_spare_capacity(route):
    qkv = route.randn(3, 300, 1, 16)
    found = ops.attention(*qkv, Layout([130, 9], route.device, capacity=Capacity(300, 5)))
    assert_op(found[:139], sdpa_per_clip([130, 9]), *qkv[:, :139], dtype=torch.float32)


def test_a_layout_for_other_frames_is_refused():
    with pytest.raises(ValueError, match="layout is for 7 frames"):
        ops.attention(*torch.ones(3, 5, 1, 16), Layout([7], "cpu"))


@DTYPES
@pytest.mark.parametrize(("head", "lengths"), [(64, [1, 129, 0]), (80, [17]), (120, [17]), (13, [3, 16])])
def test_gradients(route, dtype, head, lengths):
    qkv = route.randn(sum(lengths), 3, 1, head, dtype=dtype).unbind(1)
    ours = partial(ops.attention, layout=Layout(lengths, route.device))
    assert_gradients(ours, sdpa_per_clip(lengths), *qkv, dtype=dtype)
    route.assert_ran(*KERNELS)


@DTYPES
def test_dropout_against_stock_with_the_same_mask(route, dtype):
    lengths, dropout = [5, 65], ops.Draws(route.device)(0.25)
    qkv = route.randn(3, 70, 2, 64, dtype=dtype)
    ours = partial(ops.attention, layout=Layout(lengths, route.device), dropout=dropout)
    assert_gradients(ours, masked_per_clip(lengths, dropout), *qkv, dtype=dtype)
    route.assert_ran(*KERNELS)


def test_dropout_without_gradients(route):
    qkv, dropout = route.randn(3, 10, 2, 16), ops.Draws(route.device)(0.25)
    found = ops.attention(*qkv, Layout([5, 5], route.device), dropout=dropout)
    assert_op(found, masked_per_clip([5, 5], dropout), *qkv, dtype=torch.float32)
    route.assert_ran("_attention")


def test_dropping_everything(route):
    ours = partial(ops.attention, layout=Layout([9], route.device), dropout=ops.Draws(route.device)(1.0))
    assert not torch.stack(with_gradients(ours, route.randn(3, 9, 1, 16))).any()


@DTYPES
@pytest.mark.parametrize("sign", [1, -1])
def test_gradients_with_large_scores(route, dtype, sign):
    query, key, value = route.randn(3, 40, 1, 64, dtype=dtype)
    query[..., 0], key[..., 0] = 400, sign * 400
    ours = partial(ops.attention, layout=Layout([40], route.device))
    assert_gradients(ours, sdpa_per_clip([40]), query, key, value, dtype=dtype)


def test_an_outlying_key_costs_the_others_no_accuracy(route):
    query, key, value = route.randn(3, 40, 1, 64)
    query[..., 0], key[0, :, 0] = 4, -1000
    ours = partial(ops.attention, layout=Layout([40], route.device))
    assert_gradients(ours, sdpa_per_clip([40]), query, key, value, dtype=torch.float32)


def test_rows_that_are_not_keys_and_spare_rows_get_zero_gradients(route):
    qkv = route.randn(3, 120, 1, 16, dtype=torch.float16)
    ours = partial(ops.attention, layout=Layout([70, 9], route.device, keys=[5, 0], capacity=Capacity(120, 4)))
    qkv[:, 79:] = qkv[1:, 5:] = torch.nan
    out, d_query, d_key, d_value = with_gradients(ours, qkv)
    assert not torch.cat([out[70:], d_query[70:], d_key[5:], d_value[5:]]).any()

    def stock(*qkv):
        return sdpa_per_clip([70], [5])(*(operand[:70] for operand in qkv))

    assert_gradients(lambda *qkv: ours(*qkv)[:70], stock, *qkv, dtype=qkv.dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflows_reach_their_own_clip_alone(route):
    layout, dropout = Layout([10] * 3, route.device), ops.Draws(route.device)(0.5)
    qkv, d_out = route.randn(3, 30, 1, 80, dtype=torch.float16), route.randn(30, 1, 80, dtype=torch.float16)

    def gradient():
        leaf = qkv.clone().requires_grad_()
        return torch.autograd.grad(ops.attention(*leaf, layout, dropout=dropout), leaf, d_out)[0]

    clean = gradient()
    qkv[:, :10], d_out[25, 0, 70] = torch.nan, torch.inf
    found = gradient()
    assert found[:, 10:20].equal(clean[:, 10:20])
    assert not any(one[20:].isfinite().all() for one in found)


def test_strided_operands_and_an_expanded_gradient(route):
    def summed(attend):
        return lambda q, k, v: attend(q.permute(2, 0, 1), k, v.expand(-1, 2, -1)).sum(0)

    operands = route.randn(2, 16, 20), route.randn(20, 2, 16), route.randn(20, 1, 16)
    ours = partial(ops.attention, layout=Layout([20], route.device))
    assert_gradients(summed(ours), summed(sdpa_per_clip([20])), *operands, dtype=torch.float32)


def test_the_gradients_are_slices_of_one_matrix(triton_route):
    ours = partial(ops.attention, layout=Layout([20], triton_route.device))
    _, *found = with_gradients(ours, triton_route.randn(3, 20, 2, 16))
    assert found[0].as_strided((20, 3, 2, 16), (96, 32, 16, 1)).equal(torch.stack(found, 1))
    assert len({one.untyped_storage().data_ptr() for one in found}) == 1


@pytest.mark.parametrize("trained", range(3))
def test_one_operand_alone_is_trained(route, trained):
    qkv = route.randn(3, 20, 1, 16)

    def of_one(attend):
        return lambda x: attend(*(x if at == trained else one.to(x.dtype) for at, one in enumerate(qkv)))

    ours = partial(ops.attention, layout=Layout([20], route.device))
    assert_gradients(of_one(ours), of_one(sdpa_per_clip([20])), qkv[trained], dtype=torch.float32)
    assert len(route.launches) == route.triton * (3 if trained else 2)
