import pytest
import torch
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2PositionalConvEmbedding

from w2v2_kernels import Layout, ops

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
