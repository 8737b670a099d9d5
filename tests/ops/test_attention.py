import pytest
import torch
import torch.nn.functional as F

from w2v2_kernels import Layout, ops
from w2v2_kernels.packing import Capacity

from ..support.models import assert_op
from ..support.routes import DTYPES

LENGTHS = [1, 129, 0, 64, 63, 200]  # Either side of a tile's edge.


def sdpa_per_clip(lengths, keys=None):
    def run(*operands):
        clips = zip(
            *(operand.transpose(0, 1)[None].split(lengths, 2) for operand in operands), keys or lengths, strict=True
        )
        out = [F.scaled_dot_product_attention(q, k[:, :, :n], v[:, :, :n]) for q, k, v, n in clips if n]
        return torch.cat(out, 2)[0].transpose(0, 1)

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
