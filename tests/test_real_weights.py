"""The kernels on the real checkpoint's convolutions and last layer, where scores reach 18,000."""

import copy
import os

import pytest
import torch
from transformers import Wav2Vec2Config, Wav2Vec2Model

import w2v2_kernels as wk
from w2v2_kernels.nn.encoder_layer import NO_DROPOUTS, Stream, post_norm_layer
from w2v2_kernels.nn.positional_conv import embed_rows

from .support import excerpt as excerpts
from .support.models import assert_as_alone, assert_parity, both_precisions, call, swapped
from .support.routes import DTYPES

pytestmark = [pytest.mark.slow, DTYPES]


@pytest.fixture(scope="module")
def excerpt(request):
    path = os.environ.get("W2V2_KERNELS_EXCERPT")
    return torch.load(path) if path else excerpts.make(request.getfixturevalue("data"))


@pytest.fixture
def stock(excerpt):
    """The real model with its last layer as its only one."""
    model = Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=1)).eval().requires_grad_(False)
    weights = {name.replace("encoder.layers.11", "encoder.layers.0"): w for name, w in excerpt["weights"].items()}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model


def test_convolutions(native, stock, excerpt, dtype):
    most = 8000 if dtype == torch.float16 and not native.triton else None  # A CPU convolves float16 slowly.
    clips = [clip[:most].float() for clip in excerpt["clips"]]
    hum = torch.sin(torch.arange(32_000) * (2 * torch.pi * 50 / 16_000))
    model = swapped(stock, native, dtype)
    features = call(model, [*clips, hum]).extract_features
    native.assert_ran("_fold", "_first_conv", "_product")
    assert_as_alone(features[:-1], stock, clips, lambda output: output.extract_features, dtype)
    assert_as_alone(features[-1:], stock, [hum], lambda output: output.extract_features, dtype)

    rows = model.feature_projection.projection(features)
    found = embed_rows(model.encoder.pos_conv_embed, rows)
    sides = both_precisions(stock.encoder.pos_conv_embed, lambda m, to, _: m(rows.to(to)), dtype, native.device)
    assert_parity(found, *sides, dtype)


def test_last_layer(native, stock, excerpt, dtype):
    clips = [clip.to(native.device, dtype) for clip in excerpt["last_layer_inputs"]]
    layer = copy.deepcopy(stock.encoder.layers[0]).to(native.device, dtype)
    layout = wk.Layout([len(clip) for clip in clips], native.device)
    found = post_norm_layer(layer, Stream(torch.cat(clips)), layout, NO_DROPOUTS).x
    native.assert_ran("_attention", "_product")
    alone = lambda module, to, _: torch.cat([module(clip.to(to)[None])[0] for clip in clips])  # noqa: E731
    assert_parity(found, *both_precisions(stock.encoder.layers[0], alone, dtype, native.device), dtype)
