"""The feature encoder's gradients, against stock's on each clip alone."""

import copy

import pytest
import torch
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

from w2v2_kernels import Audio, Layout
from w2v2_kernels.nn import conv_stack
from w2v2_kernels.nn.conv_stack import count_frames, encode_audio, encode_rows, read_convs
from w2v2_kernels.packing import Capacity

from .support.models import KINDS, assert_parity, config, noise, pad, perturb
from .support.routes import DTYPES, NAMES, Route

BOTH_KINDS = pytest.mark.parametrize("kind", KINDS)
# Three layers keep the interpreter quick. A frame sees 65 samples, and the next starts 50 later.
SHAPE = {"conv_dim": (16,) * 3, "conv_kernel": (10, 7, 2), "conv_stride": (5, 5, 2)}
KERNELS = {"group": ("_first_conv_channels", "_fold_backward"), "layer": ("_first_conv_channels", "_first_conv_rows")}


@pytest.fixture(params=NAMES[:2])
def route(request, monkeypatch):
    """One grid order is enough here. Each op's own tests have both."""
    return Route(request.param, monkeypatch)


def encoder(route, kind, **overrides):
    return perturb(Wav2Vec2FeatureEncoder(config(kind, **SHAPE | overrides))).to(route.device).eval()


def frames_of(stock, clips):
    convs = [layer.conv for layer in stock.conv_layers]
    kernels, strides = [conv.kernel_size[0] for conv in convs], [conv.stride[0] for conv in convs]
    return [count_frames(len(clip), kernels, strides) for clip in clips]


def backward(features, leaves):
    upstream = torch.randint(-48, 65, features.shape, generator=torch.Generator().manual_seed(0)) / 32
    return [features, *torch.autograd.grad(features, leaves, upstream.to(features))]


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def ours(stock, clips, autocast=None, spare=0, **options):
    """The packed features, the gradient of NaN-padded rows, and those of the parameters."""
    weight, frames = stock.conv_layers[0].conv.weight, frames_of(stock, clips)
    rows = pad(clips)[0].to(weight).requires_grad_()
    layout = Layout(frames, rows.device, capacity=Capacity(sum(frames) + spare, len(clips)) if spare else None)
    with torch.autocast(rows.device.type, autocast, enabled=bool(autocast)):
        features = encode_audio(
            read_convs(stock.conv_layers), Audio.from_rows(rows, list(map(len, clips))), layout, **options
        )
    features.register_hook(lambda gradient: torch.cat([gradient[: sum(frames)], gradient[sum(frames) :] * torch.nan]))
    return backward(features[: sum(frames)], [rows, *trained(stock)])


def alone(stock, clips, rounding, autocast=None):
    weight, frames = stock.conv_layers[0].conv.weight, frames_of(stock, clips)
    rows = pad(clips)[0].to(rounding).to(weight).requires_grad_()
    with torch.autocast(rows.device.type, autocast, enabled=bool(autocast)):
        features = [stock(row[None, : len(clip)])[0].T for row, clip, n in zip(rows, clips, frames, strict=True) if n]
    return backward(torch.cat(features), [rows, *trained(stock)])


def check(stock, clips, dtype=torch.float32, autocast=False, **options):
    own, autocast = (torch.float32, dtype) if autocast else (dtype, None)
    found = ours(stock.to(own), clips, autocast, **options)
    same, exact = alone(stock, clips, own, autocast), alone(copy.deepcopy(stock).double(), clips, own)
    for one, other, truth in zip(found, same, exact, strict=True):
        assert_parity(one, other, truth, dtype)
    assert not found[1].cpu()[pad(clips)[1] == 0].any()


@BOTH_KINDS
@DTYPES
def test_mixed_clips(route, kind, dtype):
    """Under autocast in half precision. Two of the clips have no frame, and one has one."""
    route.require(dtype)
    check(encoder(route, kind), noise(180, 64, 0, 65), dtype, autocast=dtype != torch.float32)
    route.assert_ran(*KERNELS[kind], "_overlap_add")


@BOTH_KINDS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_weights(route, kind, dtype):
    route.require(dtype)
    check(encoder(route, kind), noise(180), dtype)


@BOTH_KINDS
def test_all_seven_layers(route, kind):
    """With fewer channels, one or two roundings would decide the error of three frames, ours and stock's alike."""
    stock = perturb(Wav2Vec2FeatureEncoder(config(kind, conv_dim=(64,) * 7)))
    check(stock.to(route.device).eval(), noise(400, 720))


@BOTH_KINDS
def test_checkpointed_slabs_that_cut_clips_and_spare_rows(route, monkeypatch, kind):
    monkeypatch.setattr(conv_stack, "_slab_size", lambda device: 4)
    check(encoder(route, kind), noise(280, 70), spare=1, checkpoint=True)


def test_another_activation(route):
    check(encoder(route, "group", feat_extract_activation="silu"), noise(120, 30))


@BOTH_KINDS
def test_nan_stays_in_its_clip(route, kind):
    stock, clips = encoder(route, kind), noise(99, 99, 30)
    clips[2][:] = torch.nan  # It has no frame, so nothing depends on it.
    clean = ours(stock, clips)
    assert all(one.isfinite().all() for one in clean)
    clips[0][:] = torch.nan
    assert ours(stock, clips)[1][1:].equal(clean[1][1:])


def test_rows_past_a_loud_offset_do_not_overflow(route):
    """Where the samples end, the group norm's shift has nothing to cancel. The first layer is frozen."""
    stock = encoder(route, "group")
    stock.conv_layers[0].requires_grad_(False)
    rows = torch.full((2, 130), 8000.0, device=route.device)
    with torch.autocast(route.device.type, torch.float16):
        features = encode_rows(read_convs(stock.conv_layers), rows)
    assert all(one.isfinite().all() for one in backward(features, trained(stock)))


@BOTH_KINDS
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_reaches_every_parameter(route, kind):
    stock = encoder(route, kind)
    with torch.autocast(route.device.type, torch.float16):
        features = encode_rows(read_convs(stock.conv_layers), route.randn(1, 130))
    gradients = torch.autograd.grad(features, trained(stock), torch.full_like(features, torch.inf))
    assert not any(gradient.isfinite().all() for gradient in gradients)


@BOTH_KINDS
def test_a_batch_without_frames_has_zero_gradients(route, kind):
    _, *gradients = ours(encoder(route, kind), noise(64, 3))
    assert not any(gradient.any() for gradient in gradients)


def saved_bytes(run):
    """What autograd keeps of `run()`, counting each storage once."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())


@BOTH_KINDS
def test_a_frozen_encoder_runs_as_in_inference(route, kind):
    layers, rows = encoder(route, kind).requires_grad_(False).conv_layers, route.randn(2, 130)

    def launches():
        route.launches.clear()
        assert not saved_bytes(lambda: encode_rows(read_convs(layers), rows, checkpoint=True))
        return [(name, {key: value for key, value in given.items() if key.isupper()}) for name, given in route.launches]

    assert launches() == torch.no_grad()(launches)()
    assert not any(given.get("ZERO_SPARE") for _, given in route.launches)


@BOTH_KINDS
def test_checkpointing_keeps_one_slab_at_a_time(native, monkeypatch, kind):
    layers = encoder(native, kind, conv_dim=(64,) * 3).conv_layers
    rows, slabs = native.randn(4, 100_000), []
    whole = saved_bytes(lambda: encode_rows(read_convs(layers), rows))
    assert saved_bytes(lambda: encode_rows(read_convs(layers), rows, checkpoint=True)) < whole / 8

    def measure(run, *arguments, **options):
        slabs.append(saved_bytes(lambda: run(*arguments)))
        return run(*arguments)

    monkeypatch.setattr(conv_stack, "checkpointed", measure)
    encode_rows(read_convs(layers), rows, checkpoint=True)
    assert max(slabs) < whole / 2
