"""`wk.nn` in place of the reference modules."""

import copy
import subprocess
import sys

import pytest
import torch
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

import w2v2_kernels as wk

from .support.models import KINDS, assert_parity, both_precisions, call, config, noise, pad, perturb, stock_model

hooks = pytest.mark.parametrize("hooked", [False, True])


def twins(ours, theirs, route):
    perturb(theirs).eval()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours.to(route.device).requires_grad_(False).eval(), theirs


def assert_same(found, theirs, *inputs, pick=lambda output: output, **kwargs):
    def run(module, dtype, device):
        def moved(x):
            return x.to(device, dtype if x.is_floating_point() else None)

        return pick(module(*map(moved, inputs), **{name: moved(x) for name, x in kwargs.items()}))

    assert_parity(found, *both_precisions(theirs, run, device=found.device))


@hooks
@pytest.mark.parametrize("kind", KINDS)
def test_feature_encoder(route, kind, hooked):
    ours, theirs = twins(wk.nn.FeatureEncoder(config(kind)), stock.Wav2Vec2FeatureEncoder(config(kind)), route)
    seen = []
    if hooked:
        ours.conv_layers[1].register_forward_hook(lambda *args: seen.append(args))
    rows = torch.randn(2, 2000)
    assert_same(ours(rows.to(route.device)), theirs, rows)
    clips = noise(2000, 1100)
    features = ours(pad(clips)[0].to(route.device), [2000, 1100])
    assert_same(features[1:, :, :3], theirs, clips[1][None])
    assert not features[1, :, 3:].any() and len(seen) == 2 * hooked
    route.assert_ran(*["_first_conv", "_product"] * (not hooked))


@hooks
def test_positional_conv(route, hooked):
    ours, theirs = twins(wk.nn.PositionalConv(config()), stock.Wav2Vec2PositionalConvEmbedding(config()), route)
    if hooked:
        ours.conv.register_forward_hook(lambda *args: None)
    rows = torch.randn(2, 20, 32)
    assert_same(ours(rows.to(route.device)), theirs, rows)
    rows[1, 7:] = torch.nan
    embedding = ours(rows.to(route.device), torch.tensor([20, 7]))
    assert_same(embedding[1:, :7], theirs, rows[1:, :7])
    assert not embedding[1, 7:].any()
    route.assert_ran(*["_convolve"] * (not hooked))


def attention_twins(route):
    theirs = stock.Wav2Vec2Attention(32, 2, config=config(attn_implementation="sdpa"))
    return twins(wk.nn.Attention(32, 2), theirs, route)


@pytest.mark.parametrize("form", ["none", "2d", "boolean", "additive", "causal", "biased"])
def test_attention_masks(route, form):
    ours, theirs = attention_twins(route)
    rows, real = torch.randn(2, 20, 32), torch.arange(20) < torch.tensor([[20], [7]])
    square = real[:, None, None].expand(2, 1, 20, 20)
    additive = torch.zeros(square.shape).masked_fill(~square, torch.finfo().min)
    mask = {"2d": square, "boolean": square, "additive": additive, "causal": square.tril(), "biased": -2.0 * ~square}
    given = real if form == "2d" else mask.get(form)
    out, weights = ours(rows.to(route.device), attention_mask=given if given is None else given.to(route.device))
    assert_same(
        out, theirs, rows, pick=lambda output: output[0], **{"attention_mask": mask[form]} if form in mask else {}
    )
    assert weights is None
    ran = "_attention" in {name for name, _ in route.launches}
    assert ran == (route.triton and form not in ("causal", "biased"))


def test_cross_attention(native):
    ours, theirs = attention_twins(native)
    rows, source = torch.randn(2, 5, 32), torch.randn(2, 9, 32)
    out, weights = ours(rows.to(native.device), source.to(native.device), output_attentions=True)
    assert_same(out, theirs, rows, source, pick=lambda output: output[0])
    assert weights.shape == (2, 2, 5, 9)


@pytest.mark.parametrize(
    ("kind", "apply", "hooked"), [("layer", False, False), ("group", True, False), ("group", True, True)]
)
def test_modules_put_into_a_stock_model_by_hand(native, kind, apply, hooked):
    reference, clips = stock_model(kind), noise(3000, 1500)
    model = copy.deepcopy(reference)
    base = model.wav2vec2
    base.feature_extractor = wk.nn.FeatureEncoder(model.config)
    base.encoder.pos_conv_embed = wk.nn.PositionalConv(model.config)
    for layer in base.encoder.layers:
        layer.attention = wk.nn.Attention(32, 2)
    model.load_state_dict(reference.state_dict())
    if hooked:
        base.feature_extractor.register_forward_hook(lambda *args: None)
    model = (wk.apply(model) if apply else model).to(native.device).eval()
    assert_same(call(model, clips, fill=0.0).logits[1:, :4], reference, clips[1][None], pick=lambda output: output[0])


def test_ops_and_modules_work_without_transformers_or_triton():
    program = """
import sys
sys.modules["transformers"] = sys.modules["triton"] = None
import torch, w2v2_kernels as wk
config = wk.nn.Config(conv_dim=(32,) * 7, hidden_size=32)
x = wk.nn.FeatureEncoder(config)(torch.randn(2, 800)).mT
x = wk.nn.Attention(32, 2)(x + wk.nn.PositionalConv(config)(x))[0]
print(list(wk.ops.linear(x[0], torch.eye(32)).shape), wk.CTCDecoder.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[2, 32] CTCDecoder\n"
