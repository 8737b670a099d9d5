import pytest
import torch
import torch.nn.functional as F
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2GroupNormConvLayer, Wav2Vec2LayerNormConvLayer

from w2v2_kernels import Audio, Layout, ops
from w2v2_kernels.ops.first_conv import backward_kernels

from ..support.gradients import assert_gradients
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


def check_gradients(route, dtype, kind, clips, *, autocast=False, taps=10, stride=5, channels=72, trained=range(5)):
    """Of the samples, weight, bias, gain and offset, or the `trained` of them, in slots of 80 rows."""
    route.require(dtype)
    own, lengths = torch.float32 if autocast else dtype, [len(clip) for clip in clips]
    counts = [(length - taps) // stride + 1 for length in lengths]
    slots = [-(-count // 80) for count in counts]
    operands = [torch.cat(clips), 0.3 * torch.randn(channels, 1, taps), *torch.randn(3, channels)]
    if kind == "group":
        trained = [index for index in trained if index != 2]  # The bias's is zero, which has no relative error.
    operands = [operand.to(route.device, own) for operand in operands]

    def ours(samples, weight, bias, *affine):
        audio, norm = Audio.from_packed(samples, lengths), ops.Norm(*affine)
        norm = ops.fold_group_norm(audio, weight, stride, norm) if kind == "group" else norm
        slab = ops.Slab(0, 80 * sum(slots), 80, 0)
        out = ops.first_conv(audio, Layout(slots, route.device), slab, weight, bias, stride, norm)
        return torch.cat([rows[:n] for rows, n in zip(out.split([80 * n for n in slots]), counts, strict=True)])

    def stock(samples, weight, bias, *affine):
        outs = [F.conv1d(clip[None, None], weight, bias, stride) for clip in samples.split(lengths)]
        if kind == "group":
            outs = [F.group_norm(out, channels, *affine)[0].T for out in outs]
        else:
            outs = [F.layer_norm(out[0].T, (channels,), *affine) for out in outs]
        return F.gelu(torch.cat(outs)).to(torch.float64 if weight.dtype == torch.float64 else dtype)

    def of_trained(function):
        def run(*leaves):
            given = dict(zip(trained, leaves, strict=True))
            return function(*(given.get(index, one.to(leaves[0])) for index, one in enumerate(operands)))

        return run

    leaves = [operands[index] for index in trained]
    assert_gradients(of_trained(ours), of_trained(stock), *leaves, dtype=dtype, autocast=autocast)
    ran = {name for name, _ in route.launches}
    assert ("_overlap_add" in ran) == (route.triton and 0 in trained)
    route.assert_ran(*["_first_conv_channels"] * (max(trained) > 0))


@DTYPES
@pytest.mark.parametrize("kind", LAYERS)
def test_gradients(route, dtype, kind):
    check_gradients(route, dtype, kind, noise(423, 99), autocast=dtype != torch.float32)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("sound", ["offset", "hum", "silence", "int16"])
def test_gradients_of_awkward_audio(route, kind, sound):
    (hiss,), hum = noise(400), torch.sin(torch.arange(400) * (2 * torch.pi * 50 / 16000))
    clip = {"offset": 1 + hiss / 100, "hum": hum + hiss / 1000, "silence": 0 * hiss, "int16": 8000 * hiss}[sound]
    check_gradients(route, torch.float32, kind, [clip], channels=64)


# A patch that fills its tile, and samples that no patch covers.
@pytest.mark.parametrize(("taps", "stride"), [(16, 3), (3, 4)])
def test_gradients_of_other_patches(route, taps, stride):
    check_gradients(route, torch.float32, "group", noise(150), taps=taps, stride=stride, channels=16)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("trained", [[0], [1, 3]])
def test_gradients_of_some_operands(route, kind, trained):
    check_gradients(route, torch.float32, kind, noise(200), channels=16, trained=trained)


def test_gradients_of_a_clip_that_several_programs_share(route, monkeypatch):
    monkeypatch.setattr(backward_kernels, "ROWS_PER_SPLIT", 60)
    check_gradients(route, torch.float32, "group", noise(700), channels=16)


def test_a_bias_under_a_group_norm_gets_a_zero_gradient(route):
    audio, weight, bias = Audio.from_rows(route.randn(1, 100)), route.randn(16, 1, 10), route.randn(16).requires_grad_()
    norm = ops.fold_group_norm(audio, weight, 5, ops.Norm(*route.randn(2, 16)))
    ops.first_conv(audio, Layout([1], route.device), ops.Slab(0, 19, 19, 0), weight, bias, 5, norm).sum().backward()
    assert bias.grad.equal(torch.zeros_like(bias))


def test_clips_that_share_samples_add_their_gradients(route):
    samples, weight, norm = route.randn(100).requires_grad_(), route.randn(16, 1, 10), ops.Norm(*route.randn(2, 16))

    def gradient(clips):
        audio, layout = Audio(samples, [0] * clips, [100] * clips), Layout([1] * clips, route.device)
        out = ops.first_conv(audio, layout, ops.Slab(0, 19 * clips, 19, 0), weight, None, 5, norm)
        return torch.autograd.grad(out.sum(), samples)[0]

    torch.testing.assert_close(gradient(2), 2 * gradient(1))
