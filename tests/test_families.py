"""HuBERT, UniSpeech, UniSpeech-SAT, data2vec-audio and WavLM, and models that hold one."""

import copy
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import w2v2_kernels as wk

from .support import routes
from .support.families import VARIANTS, member
from .support.models import (
    TINY,
    assert_as_alone,
    assert_as_batched,
    assert_parity,
    assert_stock,
    backends,
    both_precisions,
    call,
    noise,
    pad,
    stock_model,
    swapped,
)
from .support.spying import packed_runs
from .support.torchrun import ROOT
from .support.training import STEADY, alone, assert_trains_as_stock, ctc_batch, gradients

EVERY = pytest.mark.parametrize("variant", VARIANTS)
UNLIKE = pytest.mark.parametrize("variant", ["hubert-batch-norm", "data2vec-audio", "wavlm", "wavlm-large"])
"""Those that differ from Wav2Vec2 in more than their names."""
LENGTHS = 4000, 1300, 6500


def check_contract(variant, route):
    stock = member(variant, **STEADY, ctc_loss_reduction="sum")
    model, clips = swapped(stock, route), noise(*LENGTHS)
    with packed_runs() as runs:
        logits = call(model, clips).logits
    assert len(runs) == 2
    assert_as_alone(logits, stock, clips)
    assert (logits[1, 3:].argmax(1) == stock.config.pad_token_id).all()
    route.assert_ran("_first_conv", "_attention", "_layer_norm")

    for side in (model, stock):
        side.train()
        for module in side.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.eval()  # In training it mixes clips by design.
    assert_trains_as_stock(
        model,
        stock,
        lambda model, batch: model(**batch).loss,
        lambda stock, batch: sum(output.loss for output in alone(stock, batch)),
        [ctc_batch(noise(*LENGTHS), route.device) for _ in range(12)],
    )


@EVERY
def test_outputs_and_gradients_are_those_of_each_clip_alone(variant, native):
    check_contract(variant, native)


@pytest.mark.slow
@pytest.mark.parametrize("triton_route", routes.NAMES[1:2], indirect=True)
@pytest.mark.parametrize("variant", ["data2vec-audio", "wavlm-large"])
def test_the_same_on_the_kernels(variant, triton_route):
    check_contract(variant, triton_route)


@EVERY
def test_without_a_mask_the_output_is_stocks(variant, native):
    stock, rows = member(variant, "Model"), torch.randn(2, 3000)
    with torch.no_grad():
        found, expected = swapped(stock, native)(rows.to(native.device)), stock(rows)
    assert type(found) is type(expected) and found.keys() == expected.keys()
    for key in found:
        assert_parity(found[key], *both_precisions(stock, lambda m, to, at, key=key: m(rows.to(at, to))[key]))


@UNLIKE
@pytest.mark.parametrize("hooked", ["encoder", "encoder.layers.0", "encoder.layers.1", "feature_projection"])
def test_a_hooked_stage_still_gives_each_clip_alone(variant, hooked, native):
    stock, clips, calls = member(variant, "Model"), noise(*LENGTHS), []
    model = swapped(stock, native)
    model.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(1))
    output = call(model, clips, output_hidden_states=True)
    assert calls == [1] and "stock" in backends(model).values() and len(output.hidden_states) == 3
    assert_as_alone(output.last_hidden_state, stock, clips)
    assert_as_alone(output.hidden_states[1], stock, clips, lambda o: o.hidden_states[1], output_hidden_states=True)


@UNLIKE
@pytest.mark.parametrize("part", ["feature_encoder", "positional_conv", "attention"])
def test_one_part_gives_stocks_batched_result(variant, part, native):
    stock, clips = member(variant, "Model"), noise(*LENGTHS)
    model = swapped(stock, native, parts=part)
    assert [name for name, backend in backends(model).items() if backend != "stock"] == [part]
    assert_as_batched(call(model, clips, fill=0.0)[0], stock, clips)


@pytest.mark.parametrize(
    ("variant", "head"),
    [
        ("hubert", "ForSequenceClassification"),
        ("unispeech", "ForSequenceClassification"),
        ("unispeech-sat", "ForXVector"),
        ("wavlm", "ForXVector"),
        ("data2vec-audio", "ForAudioFrameClassification"),
    ],
)
def test_other_heads(variant, head, native):
    stock = member(variant, head, use_weighted_layer_sum=True, tdnn_dim=(16,) * 5, xvector_output_dim=16)
    clips = noise(9000, 6000)
    assert_as_alone(call(swapped(stock, native), clips).logits, stock, clips)


def test_a_hooked_first_layer_of_wavlm_on_a_single_frame(native):
    stock, clips = member("wavlm", "Model"), noise(400, 450)
    model = swapped(stock, native)
    model.encoder.layers[0].register_forward_hook(lambda *_: None)
    assert_as_alone(call(model, clips)[0], stock, clips)


def test_hubert_takes_its_flags_by_position(native):
    rows = torch.randn(1, 2000, device=native.device)
    last, states = swapped(member("hubert", "Model"), native)(rows, None, None, False, True, False)
    assert len(states) == 3 and torch.equal(last, states[-1])


def test_a_training_batch_norm_counts_real_frames_only(native):
    stock, clips = member("hubert-batch-norm", "Model", **STEADY), noise(*LENGTHS)
    narrow, wide = swapped(stock, native).train(), swapped(stock, native).train()
    assert torch.equal(call(narrow, clips)[0], call(wide, clips, width=9000)[0][:, :20])
    means = [side.encoder.pos_conv_embed.batch_norm.running_mean.cpu() for side in (narrow, wide, stock)]
    assert torch.equal(means[0], means[1]) and not torch.equal(means[0], means[2])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("variant", ["wavlm", "wavlm-large"])
def test_wavlms_table_gets_its_gradient_through_checkpoints(variant, reentrant, native):
    stock = member(variant, num_hidden_layers=4, layerdrop=0.4, mask_time_prob=0.0)
    batch = ctc_batch(noise(*LENGTHS), native.device)

    def step(checkpointed):
        model = swapped(stock, native).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        return gradients(model, lambda model: model(**batch).loss)

    plain = step(False)
    assert plain["wavlm.encoder.layers.0.attention.rel_attn_embed.weight"].any()
    torch.testing.assert_close(step(True), plain)


def test_wavlm_ignores_lora_on_attention_as_stock_does(native):
    settings = peft.LoraConfig(target_modules=["q_proj", "out_proj", "output_dense"], init_lora_weights=False)
    stock, clips = peft.get_peft_model(member("wavlm"), settings).eval(), noise(*LENGTHS)
    model = swapped(stock, native)
    assert_as_alone(call(model, clips).logits, stock, clips)
    assert "only its weight is read" in {part.name: part.reason for part in wk.explain(model)}["attention"]


def test_a_model_that_can_be_pickled_stays_swapped(native):
    stock, clips = member("data2vec-audio"), noise(*LENGTHS)
    model = pickle.loads(pickle.dumps(swapped(stock, native)))
    assert_as_alone(call(pickle.loads(pickle.dumps(model)), clips).logits, stock, clips)
    assert_stock(pickle.loads(pickle.dumps(wk.revert(model))))


def test_a_head_over_a_wrapped_base_model(native):
    stock, clips = stock_model(), noise(*LENGTHS)
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    stock.wav2vec2 = peft.get_peft_model(stock.wav2vec2, settings).eval()
    logits = call(swapped(stock, native), clips).logits
    assert_as_alone(logits, stock, clips)
    assert (logits[1, 3:].softmax(1)[:, stock.config.pad_token_id] == 1).all()


def test_an_encoder_inside_a_speech_encoder_decoder(native):
    text = transformers.BertConfig(
        vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
        is_decoder=True, add_cross_attention=True, initializer_range=0.3,
    )  # fmt: skip
    stock = transformers.SpeechEncoderDecoderModel(
        encoder=member("hubert", "Model"), decoder=transformers.BertLMHeadModel(text)
    ).eval()
    model, clips, prompt = swapped(stock, native), noise(*LENGTHS), torch.tensor([[1, 5, 7]])
    options = {"max_new_tokens": 4, "do_sample": False, "decoder_start_token_id": 1, "pad_token_id": 0}
    with packed_runs() as runs:
        logits = call(model, clips, decoder_input_ids=prompt.expand(3, -1).to(native.device)).logits
        rows, mask = (tensor.to(native.device) for tensor in pad(clips))
        written = model.generate(rows, attention_mask=mask, **options)
    assert len(runs) == 4
    assert_as_alone(logits, stock.to(native.device), clips, decoder_input_ids=prompt.to(native.device))
    assert written.tolist() == [stock.generate(clip[None].to(native.device), **options)[0].tolist() for clip in clips]


def test_every_encoder_in_a_users_own_class(native):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.towers = torch.nn.ModuleList([member("wavlm", "Model"), stock_model("group").wav2vec2])

        def forward(self, rows, attention_mask=None):
            return (sum(tower(rows, attention_mask)[0] for tower in self.towers),)

    stock, clips = Pair(), noise(*LENGTHS)
    model = swapped(stock, native)
    with packed_runs() as runs:
        assert_as_alone(call(model, clips)[0], stock, clips)
    assert len(runs) == 4
    assert_stock(wk.revert(model))


@pytest.mark.slow
def test_speechbrains_wrapper(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.support.in_speechbrain", tmp_path], cwd=ROOT, check=True)


@pytest.mark.parametrize("prefix", ["SEW", "Wav2Vec2Conformer"])
def test_other_models_are_refused_by_name(prefix):
    cls = getattr(transformers, prefix + "Model")
    convs = {"conv_kernel": (10, 3, 3, 3, 3, 2, 2), "conv_stride": (5, 2, 2, 2, 2, 2, 2)}
    model = torch.nn.Sequential(cls(cls.config_class(**TINY | convs)))
    before = [copy.copy(vars(module)) for module in model.modules()]
    with pytest.raises(TypeError, match=f"Sequential \\(with {prefix}Model\\) is not supported"):
        wk.apply(model)
    assert [vars(module).keys() for module in model.modules()] == [state.keys() for state in before]
