"""`register`: the literal `use_kernels=True` and `attn_implementation`, with the network off."""

import json

import huggingface_hub
import pytest
import torch
import transformers
from transformers import Wav2Vec2ForCTC

import w2v2_kernels as wk

from .support.families import VARIANTS, member
from .support.models import (
    assert_as_alone,
    assert_as_batched,
    assert_stock,
    backends,
    call,
    device_map,
    noise,
    stock_model,
)
from .support.spying import packed_runs


@pytest.fixture(autouse=True)
def _registered_and_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    wk.register()


@pytest.fixture
def stock(tmp_path):
    model = stock_model()
    model.save_pretrained(tmp_path)
    return model


def test_use_kernels(route, stock, tmp_path):
    model, clips = Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=True).to(route.device), noise(2000, 900)
    assert_as_alone(call(model, clips).logits, stock, clips)
    route.assert_ran("_first_conv", "_product", "_convolve", "_attention")
    assert set(backends(model).values()) == {"triton" if route.triton else "pytorch"}
    assert "not fused" not in str(wk.explain(model))
    assert_as_alone(call(model.train().eval(), clips).logits, stock, clips)
    assert_stock(Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=False))


@pytest.mark.parametrize(
    "head", ["Model", "ForSequenceClassification", "ForAudioFrameClassification", "ForXVector", "ForPreTraining"]
)
def test_use_kernels_on_every_head(native, head, tmp_path):
    cls = getattr(transformers, f"Wav2Vec2{head}")
    stock, clips = stock_model(cls=cls, num_labels=9), noise(9000, 7000)
    stock.save_pretrained(tmp_path)
    model = cls.from_pretrained(tmp_path, use_kernels=True, device_map=native.device)
    assert_as_alone(call(model, clips)[0], stock, clips)


@pytest.mark.parametrize("variant", VARIANTS)
def test_use_kernels_in_every_family(native, variant, tmp_path):
    stock, clips = member(variant, layerdrop=0.0, mask_time_prob=0.0), noise(2000, 900)
    stock.save_pretrained(tmp_path)
    model = type(stock).from_pretrained(tmp_path, use_kernels=True, device_map=native.device)
    with packed_runs() as runs:
        assert_as_alone(call(model, clips).logits, stock, clips)
        call(model.train(), clips)
    assert runs == [False, False, True, True]


def test_loading_for_a_gpu_does_not_reach_for_the_hub(stock, tmp_path, monkeypatch):
    import kernels

    model = Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cuda")
    assert "stock" not in backends(model).values()


@pytest.mark.parametrize("offloaded", [None, "wav2vec2.encoder.layers.1", "wav2vec2"])
def test_use_kernels_with_a_device_map(native, stock, tmp_path, offloaded):
    options = {"device_map": device_map(native, offloaded), "offload_folder": tmp_path / "offload"}
    model, clips = Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=True, **options), noise(2000, 900)
    assert_as_alone(call(model.train().eval(), clips).logits, stock, clips)


def test_apply_and_revert_outlast_a_change_of_mode(stock, tmp_path):
    model, clips = Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=True), noise(2000, 900)
    assert set(backends(wk.revert(model).train().eval()).values()) == {"stock"}
    assert_as_batched(call(model, clips, fill=0.0).logits, stock, clips)
    assert backends(wk.apply(model, "attention").train().eval())["feature_encoder"] == "stock"
    assert_as_alone(call(wk.apply(model).train().eval(), clips).logits, stock, clips)


def test_padded_group_norm(stock, tmp_path):
    wk.register(group_norm="padded")
    model, clips = Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=True), noise(2000, 900)
    found, expected = (call(each, clips, fill=0.0).logits[:, :2] for each in (model, stock))
    torch.testing.assert_close(found, expected)
    assert "stock" not in backends(model).values()


class Doubled(Wav2Vec2ForCTC):
    def forward(self, input_values, attention_mask=None, gain=2):
        return (gain * super().forward(input_values, attention_mask).logits,)


def test_a_subclass_keeps_its_own_forward(stock, tmp_path):
    model, clips = Doubled.from_pretrained(tmp_path, use_kernels=True), noise(2000, 900)
    assert_as_alone(call(model, clips)[0] / 2, stock, clips)
    assert_as_alone(call(wk.apply(model), clips, gain=4)[0] / 4, stock, clips)


def test_attn_implementation_swaps_attention_alone(route, stock, tmp_path):
    model = Wav2Vec2ForCTC.from_pretrained(tmp_path, attn_implementation="w2v2_kernels", use_kernels=False)
    clips = noise(4000, 900)
    assert_as_batched(call(model.to(route.device), clips, fill=0.0).logits, stock, clips)
    assert {name for name, _ in route.launches} == ({"_scan_mask", "_attention"} if route.triton else set())
    assert [name for name, backend in backends(model).items() if backend != "stock"] == ["attention"]


def test_attn_implementation_with_gradients_and_weights(stock, tmp_path):
    clips = noise(4000, 900)
    rows, mask = torch.nn.utils.rnn.pad_sequence(clips, True), torch.arange(4000) < torch.tensor([[4000], [900]])
    results = []
    for name in ("w2v2_kernels", "eager"):
        model = Wav2Vec2ForCTC.from_pretrained(tmp_path, attn_implementation=name, use_kernels=False)
        model(rows, mask).logits.square().sum().backward()
        gradient = model.wav2vec2.feature_projection.projection.weight.grad
        results.append((gradient, model(rows, mask, output_attentions=True).attentions))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_speech_pipeline_gives_each_clip_its_own_text(native, stock, tmp_path):
    tokens = ["A", "B", "|", "<pad>", "<s>", "</s>", "<unk>", *"CDEFG"]
    (tmp_path / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)

    def texts(use_kernels, batch_size):
        options = {"device": native.device, "model_kwargs": {"use_kernels": use_kernels}}
        pipeline = transformers.pipeline("automatic-speech-recognition", str(tmp_path), **options)
        return [result["text"] for result in pipeline([clip.numpy() for clip in clips], batch_size=batch_size)]

    clips = noise(9000, 2000, 5000)
    assert texts(True, 3) == texts(False, 1) != texts(False, 3)
