import pytest
import torch
import torch.nn.functional as F
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2PositionalConvEmbedding

from w2v2_kernels import Layout, ops
from w2v2_kernels.packing import Capacity

from ..support.gradients import assert_gradients, with_gradients
from ..support.models import assert_parity, both_precisions, config, perturb
from ..support.routes import DTYPES


def check(route, dtype, group, taps, lengths):
    x = route.randn(sum(lengths), 2 * group, dtype=dtype)
    stock = perturb(Wav2Vec2PositionalConvEmbedding(config(hidden_size=2 * group, num_conv_pos_embeddings=taps)))
    conv = stock.to(route.device, dtype).requires_grad_(False).conv
    norm = conv.parametrizations.weight
    found = ops.positional_conv(x, Layout(lengths, route.device), norm.original1, conv.bias, magnitude=norm.original0)

    def alone(module, precision, _):
        return torch.cat([clip + module(clip[None])[0] for clip in x.to(precision).split(lengths) if len(clip)])

    assert_parity(found, *both_precisions(stock, alone, dtype, route.device), dtype)
    route.assert_ran("_tap_squares", "_lay_filters", "_lay_frames", "_convolve")


@DTYPES
@pytest.mark.parametrize(
    ("group", "taps"), [(48, 12), (64, 12), (80, 5), (120, 4), (5, 1), (8, 128)], ids=lambda value: str(value)
)
def test_group_widths_and_taps(route, dtype, group, taps):
    check(route, dtype, group, taps, [3, 0, 70, 1])


def test_more_frames_than_a_tile(route):
    check(route, torch.float16, 16, 7, [1500, 900])


@pytest.mark.parametrize("before", range(30, 47, 3))
def test_nan_stays_in_its_clip_wherever_the_rows_fall(route, before):
    x, weight = route.randn(before + 40, 8, dtype=torch.float16), route.randn(8, 8, 6, dtype=torch.float16)
    layout = Layout([before, 20, 20], route.device)
    clean = ops.positional_conv(x, layout, weight)
    x[before:-20] = torch.nan
    found = ops.positional_conv(x, layout, weight)
    assert found[:before].equal(clean[:before]) and found[-20:].equal(clean[-20:])


def operands(route, frames, group, taps, dtype=torch.float32):
    """x, the weight, the bias and the magnitude, for two groups."""
    x, bias = route.randn(frames, 2 * group, dtype=dtype), route.randn(2 * group, dtype=dtype)
    weight = route.randn(2 * group, group, taps, dtype=dtype, scale=(group * taps) ** -0.5)
    return [x, weight, bias, route.randn(1, 1, taps, dtype=dtype, scale=(2 * group / taps) ** 0.5)]


def both_ways(layout, gelu=True, residual=True):
    """Our op, and stock PyTorch on each clip alone."""

    def ours(x, weight, bias=None, magnitude=None):
        return ops.positional_conv(x, layout, weight, bias, magnitude=magnitude, gelu=gelu, residual=residual)

    def stock(x, weight, bias=None, magnitude=None):
        weight = weight if magnitude is None else torch._weight_norm(weight, magnitude, 2)
        settings = {"padding": weight.shape[2] // 2, "groups": x.shape[1] // weight.shape[1]}
        clips = [clip for clip in x.split(layout.lengths) if len(clip)]
        out = torch.cat([F.conv1d(clip.T, weight, bias, **settings).T[: len(clip)] for clip in clips])
        out = F.gelu(out) if gelu else out
        return x + out if residual else out

    return ours, stock


def check_gradients(route, dtype, group, taps, lengths, count=4, **parts):
    ways = both_ways(Layout(lengths, route.device), **parts)
    assert_gradients(*ways, *operands(route, sum(lengths), group, taps, dtype)[:count], dtype=dtype)
    route.assert_ran("_convolve", "_correlate", "_filter_gradients")


@DTYPES
def test_gradients_for_odd_sizes(route, dtype):
    check_gradients(route, dtype, 5, 19, [3, 0, 70, 1])


@pytest.mark.parametrize(("group", "taps"), [(48, 4), (64, 4), (80, 5), (120, 4), (8, 128)], ids=str)
@DTYPES
def test_gradients_for_group_widths_and_taps(native, dtype, group, taps):
    check_gradients(native, dtype, group, taps, [3, 0, 170, 1])


@pytest.mark.parametrize(("group", "taps", "count"), [(48, 16, 2), (57, 3, 2), (4, 128, 4)])
def test_gradients_of_several_tiles(triton_route, group, taps, count):
    check_gradients(triton_route, torch.float16, group, taps, [70, 1], count)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gradients_under_autocast(route, dtype):
    route.require(dtype)
    x, *parameters = operands(route, 60, 16, 16)
    assert_gradients(*both_ways(Layout([31, 29], route.device)), x.to(dtype), *parameters, dtype=dtype, autocast=True)
    route.assert_ran("_correlate")


@pytest.mark.parametrize(("gelu", "residual", "taps", "count"), [(False, False, 1, 2), (True, False, 2, 3)])
def test_gradients_with_parts_left_out(route, gelu, residual, taps, count):
    check_gradients(route, torch.float32, 4, taps, [20, 19], count, gelu=gelu, residual=residual)


def test_gradients_over_more_frames_than_a_tile_before_hopper(triton_route):
    triton_route.pretend(80, 6)
    check_gradients(triton_route, torch.float16, 4, 7, [700, 400], count=3)


@pytest.mark.parametrize("trained", range(4), ids=["x", "weight", "bias", "magnitude"])
def test_frozen_operands_cost_no_product(route, trained):
    values = operands(route, 29, 4, 6)

    def of_one(function):
        return lambda one: function(*(one if at == trained else other.to(one) for at, other in enumerate(values)))

    assert_gradients(*map(of_one, both_ways(Layout([20, 9], route.device))), values[trained], dtype=torch.float32)
    products = [name for name, _ in route.launches if name in ("_convolve", "_correlate")]
    assert products[1:] == [["_convolve"], ["_correlate"], [], ["_correlate"]][trained] * route.triton


def test_gradients_of_strided_operands_from_an_expanded_gradient(route):
    def summed(function):
        return lambda *values: function(*values).sum(0)

    values = [torch.stack([one, one], -1)[..., 0] for one in operands(route, 29, 4, 6)]
    ours, stock = both_ways(Layout([20, 9], route.device))
    # Stock's weight norm reads its operands as if they were contiguous.
    dense = summed(lambda *values: stock(*(one.contiguous() for one in values)))
    assert_gradients(summed(ours), dense, *values, dtype=torch.float32)
    route.assert_ran("_correlate")


def test_spare_rows_reach_no_gradient(route):
    ours, _ = both_ways(Layout([20, 9], route.device, capacity=Capacity(50, 4)))
    _, stock = both_ways(Layout([20, 9], route.device))

    def with_spare_rows(x, *parameters):
        return ours(F.pad(x, (0, 0, 0, 21), value=torch.nan), *parameters)[:29]

    assert_gradients(with_spare_rows, stock, *operands(route, 29, 4, 6), dtype=torch.float32)
    # The layers on either side sum over the spare rows too.
    assert all(one.isfinite().all() for one in with_gradients(ours, operands(route, 50, 4, 6)))
    route.assert_ran("_correlate")


@pytest.mark.parametrize("taps", [5, 6])
def test_nan_stays_out_of_other_clips_gradients(route, taps):
    # Each pair of clips is odd in length, so the good ones start and end at every place in a row.
    lengths = [4, 3] * 9
    x, weight, *_ = operands(route, sum(lengths), 4, taps, torch.float16)
    ours, _ = both_ways(Layout(lengths, route.device))
    good = torch.arange(len(x), device=route.device) % 7 < 4
    _, clean = with_gradients(lambda x: ours(x, weight), [x])
    _, found = with_gradients(lambda x: ours(x, weight), [x.where(good[:, None], torch.nan)])
    assert found[good].equal(clean[good]) and found[~good].isnan().all()


def test_an_overflow_reaches_every_parameter(route):
    x, *parameters = (one.requires_grad_() for one in operands(route, 29, 4, 6))
    with torch.autocast(route.device.type, torch.float16):
        out = both_ways(Layout([20, 9], route.device))[0](x, *parameters)
    d_out = torch.ones_like(out)
    d_out[-1] = 1e9
    assert not any(one.isfinite().all() for one in torch.autograd.grad(out, parameters, d_out))
