import pytest
import torch
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2GroupNormConvLayer, Wav2Vec2LayerNormConvLayer

from w2v2_kernels import Audio, Layout, ops

from ..support.models import assert_parity, both_precisions, config, noise, pad, perturb
from ..support.routes import DTYPES

LAYERS = {"group": Wav2Vec2GroupNormConvLayer, "layer": Wav2Vec2LayerNormConvLayer}


def check(route, dtype, kind, clips, **overrides):
    """With slots of 64 rows and a gap of one, as in the real models."""
    route.require(dtype)
    stock = perturb(LAYERS[kind](config(kind, conv_dim=(72,) * 7, **overrides)))
    conv, norm = stock.to(route.device, dtype).requires_grad_(False).conv, stock.layer_norm
    audio = Audio.from_rows(pad(clips)[0].to(route.device), [len(clip) for clip in clips])
    frames = [(len(clip) - 80) // 320 for clip in clips]
    layout = Layout(frames, route.device)
    if kind == "group":
        norm = ops.fold_group_norm(audio, conv.weight, 5, norm)
    slab = ops.Slab(0, (sum(frames) + len(clips) - 1) * 64 + 15, 64, 1)
    out = ops.first_conv(audio, layout, slab, conv.weight, conv.bias, 5, norm)
    route.assert_ran("_first_conv", *["_patch_moments", "_fold"] * (kind == "group"))

    for index, (clip, count) in enumerate(zip(clips, frames, strict=True)):
        start, rows = (sum(frames[:index]) + index) * 64, count * 64 + 13

        def alone(module, precision, device, clip=clip, rows=rows):
            return module(clip.to(device, dtype).to(precision)[None, None])[0].T[:rows]

        assert_parity(out[start : start + rows], *both_precisions(stock, alone, dtype, route.device), dtype)


@DTYPES
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("bias", [True, False])
def test_both_norms_with_and_without_bias(route, dtype, kind, bias):
    check(route, dtype, kind, noise(400, 1039, 720), conv_bias=bias)


def test_statistics_of_a_clip_longer_than_one_pass(route):
    check(route, torch.float32, "group", noise(11_000))


def test_a_patch_that_fills_its_tile(route):
    check(route, torch.float32, "group", noise(800), conv_kernel=(16, 3, 3, 3, 3, 2, 2))


def test_a_filter_that_nulls_mains_hum_keeps_its_variance(route):
    hum = 1000 * torch.sin(torch.arange(4000, dtype=torch.float64) * (2 * torch.pi * 50 / 16000)).float()
    weight = torch.tensor([[[1.0, -3, 3, -1, 0, 0, 0, 0, 0, 0]]], device=route.device)
    norm = ops.Norm(torch.ones(1, device=route.device), torch.zeros(1, device=route.device), 0.0)
    scale, _ = ops.fold_group_norm(Audio.from_rows(hum[None].to(route.device)), weight, 5, norm)
    spread = torch.conv1d(hum.double()[None], weight.double().cpu(), stride=5).std(correction=0)
    assert scale.item() == pytest.approx(1 / spread.item(), rel=1e-3)
