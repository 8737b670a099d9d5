"""Every kernel through a whole small model, and the inputs that have broken other Wav2Vec2 tooling."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import Wav2Vec2Config, Wav2Vec2Model

import w2v2_kernels as wk
from w2v2_kernels.nn import conv_stack
from w2v2_kernels.ops import backend

from .support.models import (
    KINDS,
    assert_as_alone,
    assert_parity,
    both_precisions,
    call,
    noise,
    pad,
    stock_model,
    swapped,
)
from .support.routes import DTYPES

KERNELS = ("_scan_mask", "_first_conv", "_product", "_layer_norm", "_lay_filters", "_convolve", "_attention")
kinds = pytest.mark.parametrize("kind", KINDS)


@DTYPES
@kinds
def test_each_row_is_as_alone(route, kind, dtype):
    stock = stock_model(kind, adapter_attn_dim=8 if kind == "layer" else None)
    clips = noise(2000, 5200, 400, 719)
    logits = call(swapped(stock, route, dtype), clips).logits
    route.assert_ran(*KERNELS, *["_patch_moments", "_fold"] * (kind == "group"))
    assert logits.dtype == dtype
    assert_as_alone(logits, stock, clips, dtype=dtype)


@pytest.mark.parametrize(
    "overrides",
    [
        {"conv_dim": (12, 20, 9), "conv_kernel": (7, 5, 4), "conv_stride": (3, 3, 1), "num_feat_extract_layers": 3},
        {"conv_dim": (16, 16), "conv_kernel": (4, 2), "conv_stride": (9, 5), "num_feat_extract_layers": 2},
        {"conv_dim": (16,), "conv_kernel": (40,), "conv_stride": (20,), "num_feat_extract_layers": 1},
        {"hidden_act": "relu", "feat_extract_activation": "gelu_new", "conv_bias": True, "layer_norm_eps": 0.1},
        {"hidden_size": 30, "num_attention_heads": 3, "num_conv_pos_embeddings": 7, "do_stable_layer_norm": True},
        {"hidden_size": 136, "num_attention_heads": 1, "feat_extract_norm": "layer", "num_hidden_layers": 1},
    ],
    ids=["odd convs", "strides past kernels", "one long conv", "activations", "odd widths", "a wide head"],
)
def test_unusual_configs(route, overrides):
    stock, clips = stock_model(**overrides), noise(800, 410)
    assert_as_alone(call(swapped(stock, route), clips).logits, stock, clips)
    route.assert_ran("_convolve")


@kinds
def test_slabs_may_end_anywhere(route, kind, monkeypatch):
    monkeypatch.setattr(conv_stack, "_slab_size", lambda device: 3)
    stock, clips = stock_model(kind, num_hidden_layers=1), noise(1400, 720, 400, 1100)
    assert_as_alone(call(swapped(stock, route), clips).logits, stock, clips)


@kinds
@pytest.mark.parametrize("seconds", [2, 30])
@pytest.mark.parametrize("fill", [0.0, "noise", torch.nan])
def test_padding_does_not_matter(native, kind, seconds, fill):
    stock, clips = stock_model(kind), noise(16_000)
    assert_as_alone(call(swapped(stock, native), clips, 16_000 * seconds, fill).logits, stock, clips)


@kinds
def test_silence_offset_hum_and_int16_scale(route, kind):
    # Each clip is compared by itself, and a few frames are too few to measure an error on.
    samples = 1600 if route.interpreted else 16_000
    stock, (normal,) = stock_model(kind, num_hidden_layers=1), noise(samples)
    hum = torch.sin(torch.arange(samples) * (2 * torch.pi * 50 / 16_000))
    clips = [torch.zeros(samples), 5 + 0.01 * normal, hum, 8000 * normal, normal]
    logits = call(swapped(stock, route), clips).logits
    for row, clip in zip(logits, clips, strict=True):
        assert_as_alone(row[None], stock, [clip])


@kinds
def test_nan_in_one_clip_leaves_the_others_untouched(route, kind):
    model, clips = swapped(stock_model(kind, num_hidden_layers=1), route), noise(1040, 1359, 900)
    clean = call(model, clips).logits
    clips[1][[0, -1]] = torch.nan
    logits = call(model, clips).logits
    assert logits[1, 0].isnan().all() and logits[::2].equal(clean[::2])


@kinds
def test_clips_too_short_for_a_frame(route, kind):
    stock = stock_model(kind, num_hidden_layers=1)
    clips = noise(0, 1, 399, 400, 719, 720, 2000 if route.interpreted else 80_000)
    model = swapped(stock, route)
    logits = call(model, clips).logits
    frames = (logits.softmax(-1)[..., stock.config.pad_token_id] < 1).sum(1).tolist()
    assert frames == [0, 0, 0, 1, 1, 2, logits.shape[1]]
    assert_as_alone(logits[3:], stock, clips[3:])
    assert [t.text for t in wk.CTCDecoder(list("abcdefghijkl"), blank=3).greedy(logits[:3])] == [""] * 3
    assert call(model, clips[:3]).logits.shape == (3, 0, 12)
    assert call(model, clips[:3], width=800).logits.argmax(-1).tolist() == [[3, 3]] * 3


@kinds
def test_without_a_mask_every_sample_is_audio(native, kind):
    stock, (rows, _) = stock_model(kind), pad(noise(3000, 1000), fill=0.0)
    with torch.no_grad():
        assert_as_alone(swapped(stock, native)(rows.to(native.device)).logits, stock, list(rows))


@kinds
def test_padded_group_norm_gives_stocks_batched_result(route, kind):
    stock, (rows, mask) = stock_model(kind, num_hidden_layers=1), pad(noise(3000, 1000), fill=0.5)
    with torch.no_grad():
        logits = swapped(stock, route, group_norm="padded")(rows.to(route.device), mask.to(route.device)).logits

    def batched(model, dtype, device):
        logits = model(rows.to(device, dtype), mask.to(device)).logits
        return logits[0], logits[1, :2]

    assert_parity((logits[0], logits[1, :2]), *both_precisions(stock, batched, device=route.device))


@pytest.mark.parametrize(
    ("shape", "mask", "message"),
    [
        ((1, 800), [[1] * 400 + [0] + [1] * 399], "holes"),
        ((1, 800), [[0] * 400 + [1] * 400], "left padding"),
        ((1, 800), [1] * 800, "attention_mask must have the shape of input_values"),
        ((1, 800), [[1] * 900], "attention_mask must have the shape of input_values"),
        ((800,), None, r"shape \[clips, samples\]"),
        ((1, 1, 800), None, r"shape \[clips, samples\]"),
    ],
)
def test_bad_masks_and_ranks_are_named(native, shape, mask, message):
    mask = mask and torch.tensor(mask, device=native.device)
    with pytest.raises(ValueError, match=message):
        swapped(stock_model(), native)(torch.zeros(shape, device=native.device), mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32, torch.bfloat16], ids=str)
def test_mask_dtypes(native, dtype):
    model, clips = swapped(stock_model(), native), noise(5000, 3001)
    rows, mask = pad(clips)
    with torch.no_grad():
        assert model(rows.to(native.device), mask.to(native.device, dtype)).logits.equal(call(model, clips).logits)


@kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(route, kind, dtype):
    route.require(dtype)
    stock, clips = stock_model(kind, Wav2Vec2Model).to(route.device), noise(3000, 1500)
    _, exact = both_precisions(stock, lambda m, d, at: [m(clip.to(at, d)[None]) for clip in clips], device=route.device)
    with torch.autocast(route.device.type, dtype), torch.no_grad():
        output = call(swapped(stock, route), clips)
        alone = [stock(clip.to(route.device)[None]) for clip in clips]
    route.assert_ran(*KERNELS)
    for name, rows in output.items():
        assert rows.dtype == alone[0][name].dtype
        found = [row[None, : clip[name].shape[1]] for row, clip in zip(rows, alone, strict=True)]
        assert_parity(found, [clip[name] for clip in alone], [clip[name] for clip in exact], dtype)


@pytest.mark.parametrize("view", [lambda x: x.T.contiguous().T, lambda x: x[:, 1::2], lambda x: x[:1].expand(2, -1)])
def test_strided_inputs_are_as_dense_copies_and_unchanged(route, view):
    model = swapped(stock_model(num_hidden_layers=1), route)
    rows, mask = (view(tensor.to(route.device)) for tensor in pad(noise(1800, 1200), 2000, fill="noise"))
    dense = rows.clone(memory_format=torch.contiguous_format), mask.clone(memory_format=torch.contiguous_format)
    with torch.no_grad():
        assert model(rows, mask).logits.equal(model(*dense).logits)
    assert rows.equal(dense[0]) and mask.equal(dense[1])


def test_convolutions_of_full_width_keep_the_tolerance(native):
    stock, clips = Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=1)).eval(), noise(16_000)
    assert_as_alone(call(swapped(stock, native), clips).last_hidden_state, stock, clips)


def test_two_threads_on_one_model(native):
    model = swapped(stock_model(), native)
    batches = [noise(2000 + 500 * index, 900) for index in range(8)]
    expected = [call(model, clips).logits for clips in batches]
    with ThreadPoolExecutor(2) as pool:
        for found, logits in zip(pool.map(lambda clips: call(model, clips).logits, batches), expected, strict=True):
            torch.testing.assert_close(found, logits)


def test_a_shortened_stride_gives_more_frames(native):
    stock, clips = stock_model(), noise(3000, 1500)
    stock.wav2vec2.feature_extractor.conv_layers[-1].conv.stride = (1,)
    assert_as_alone(call(swapped(stock, native), clips).logits, stock, clips)


def test_a_broken_kernel_raises(triton_route, monkeypatch):
    from w2v2_kernels.ops.attention import kernels

    monkeypatch.setattr(kernels, "_attention", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call(swapped(stock_model(), triton_route), noise(400))


@pytest.mark.parametrize(
    ("triton", "major", "reason"),
    [(True, 7, "sm_75, and the kernels need sm_80"), (False, 9, "Triton is not installed")],
)
def test_old_gpus_and_no_triton_take_the_plain_path(monkeypatch, triton, major, reason):
    card = type("Card", (), {"major": major, "minor": 5, "name": "A card", "multi_processor_count": 40})
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        patch.setattr(backend.importlib.util, "find_spec", lambda name: triton or None)
        verdict = backend.probe.__wrapped__(torch.device("cuda", 0))
    monkeypatch.setattr(backend, "probe", lambda device: verdict)
    stock, clips = stock_model(), noise(1000, 500)
    model = wk.apply(copy.deepcopy(stock))
    assert all(part.backend == "pytorch" and reason in part.reason for part in wk.explain(model))
    assert_as_alone(call(model, clips).logits, stock, clips)
