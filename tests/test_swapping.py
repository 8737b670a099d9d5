"""`apply` and `revert`, and all that users do to a model before and after them."""

import copy
import inspect

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import Wav2Vec2ForCTC, Wav2Vec2Model

import w2v2_kernels as wk

from .support.models import (
    KINDS,
    assert_as_alone,
    assert_as_batched,
    assert_parity,
    assert_stock,
    backends,
    both_precisions,
    call,
    device_map,
    noise,
    pad,
    stock_model,
    swapped,
)
from .support.training import STEADY

kinds = pytest.mark.parametrize("kind", KINDS)
LENGTHS, FRAMES = (4200, 2100), (12, 6)


def assert_swapped_and_right(model, stock, dtype=torch.float32):
    """Stock cannot pass this: it turns NaN padding into NaN logits."""
    clips = noise(*LENGTHS)
    assert_as_alone(call(model, clips).logits, stock, clips, dtype=dtype)


def test_apply_twice_and_revert_touch_one_model_and_no_parameter(native):
    model, other = stock_model().to(native.device), stock_model()
    stock, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    assert wk.apply(wk.apply(model)) is model and type(model) is Wav2Vec2ForCTC
    assert all(a is b for a, b in zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert_stock(other)
    assert_swapped_and_right(model, stock)

    assert_stock(wk.revert(model))
    clips = noise(*LENGTHS)
    assert call(model, clips, fill=0.0).logits.equal(call(stock, clips, fill=0.0).logits)


def test_saving_copying_and_converting(native, tmp_path):
    stock = stock_model()
    model = swapped(stock, native)
    model.save_pretrained(tmp_path)
    assert "w2v2" not in (tmp_path / "config.json").read_text()
    assert_swapped_and_right(model, Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=False))

    twin = copy.deepcopy(model)
    model.load_state_dict(stock_model().state_dict())
    assert_swapped_and_right(twin.to("cpu").train().eval().to(native.device), stock)
    assert_swapped_and_right(twin.half(), stock, torch.float16)


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()


def edit_data(model):
    for parameter in model.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))


@pytest.mark.parametrize("change", [step, edit_data, lambda m: m.load_state_dict(stock_model().state_dict())])
def test_the_next_call_uses_new_weights(route, change):
    model = swapped(stock_model(), route)
    call(model, noise(400))
    change(model)
    assert_swapped_and_right(model, wk.revert(copy.deepcopy(model)))


def test_mms_adapter_with_another_vocabulary(native, tmp_path):
    stock_model("layer", adapter_attn_dim=8).save_pretrained(tmp_path)
    french = stock_model("layer", adapter_attn_dim=8, vocab_size=17)._get_adapters()
    save_file({name: weight.detach() for name, weight in french.items()}, tmp_path / "adapter.fra.safetensors")
    stock = Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=False)
    model = swapped(stock, native)
    call(model, noise(400))
    for each in (model, stock):
        each.load_adapter("fra")
    assert model.lm_head.out_features == 17
    assert_swapped_and_right(model, stock)


@torch.enable_grad()
def gradients(model, clips, batched):
    """Of a loss over each clip's own frames, for every parameter that is trained, as one vector."""
    like = next(model.parameters())
    model.zero_grad()
    if batched:
        rows, mask = pad(clips)
        logits = model(rows.to(like), mask.to(like.device)).logits
        logits = [row[: (len(clip) - 80) // 320] for row, clip in zip(logits, clips, strict=True)]
    else:
        logits = [model(clip.to(like)[None]).logits[0] for clip in clips]
    sum(row.sin().sum() for row in logits).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def assert_gradients_as_alone(model, stock):
    clips = noise(*LENGTHS)
    found = gradients(model, clips, batched=True)
    assert_parity(found, *both_precisions(stock, lambda m, *_: gradients(m, clips, batched=False), device=found.device))


@kinds
def test_eval_with_gradients_on(route, kind):
    stock = stock_model(kind, conv_bias=True)
    assert_gradients_as_alone(swapped(stock, route), stock)
    route.assert_ran("_attention_d_query", "_layer_norm_backward", "_correlate", "_first_conv_channels")


@kinds
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["no checkpointing", "checkpointing", "reentrant"])
@pytest.mark.parametrize("frozen", [False, True])
def test_training_mode_has_the_right_gradients(native, kind, reentrant, frozen):
    stock = stock_model(kind, **STEADY).train()
    if frozen:
        stock.freeze_feature_encoder()
    model = swapped(stock, native)
    if reentrant is not None:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_gradients_as_alone(model, stock)


def with_lora(model):
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, settings).eval()


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora(route, order):
    plain = stock_model(num_hidden_layers=1)
    stock = with_lora(copy.deepcopy(plain))
    model = copy.deepcopy(plain)
    model = (wk.apply(with_lora(model)) if order == "before" else with_lora(wk.apply(model))).to(route.device)
    assert_swapped_and_right(model, stock)
    route.assert_ran("_attention")
    assert "q_proj is wrapped" in str(wk.explain(model))
    assert_gradients_as_alone(model, stock)
    with model.disable_adapter():
        assert_swapped_and_right(model, plain)
    assert_swapped_and_right(model.merge_and_unload(), stock.merge_and_unload())


@kinds
@pytest.mark.parametrize("request_", [True, [1]], ids=["all", "one"])
def test_hidden_states(route, kind, request_):
    stock, clips = stock_model(kind), noise(*LENGTHS)
    states = call(swapped(stock, route), clips, output_hidden_states=request_).hidden_states
    route.assert_ran("_attention")
    expected = call(stock, clips, fill=0.0, output_hidden_states=request_).hidden_states
    assert [getattr(state, "shape", None) for state in states] == [getattr(state, "shape", None) for state in expected]
    for index, state in enumerate(states):
        if state is not None:
            assert not state[1, FRAMES[1] :].any()
            pick = lambda output, index=index: output.hidden_states[index]  # noqa: E731
            assert_as_alone(state, stock, clips, pick, output_hidden_states=request_)


def test_attentions(native):
    stock, clips = stock_model(attn_implementation="eager"), noise(*LENGTHS)
    model = swapped(stock, native)
    output = call(model, clips, output_attentions=True)
    assert_as_alone(output.logits, stock, clips)
    assert [scores.shape for scores in output.attentions] == [(2, 2, 12, 12)] * 2
    expected = stock(clips[1][None], output_attentions=True).attentions[1][0]
    torch.testing.assert_close(output.attentions[1][1].cpu(), nn.functional.pad(expected, (0, 6, 0, 6)))
    assert "output_attentions" in str(wk.explain(model, output_attentions=True))


@pytest.mark.parametrize("cls", [Wav2Vec2Model, Wav2Vec2ForCTC])
@pytest.mark.parametrize("states", [False, True])
def test_tuples(native, cls, states):
    stock, clips = stock_model(cls=cls), noise(*LENGTHS)
    output = call(swapped(stock, native), clips, return_dict=False, output_hidden_states=states)
    assert type(output) is tuple
    assert len(output) == len(call(stock, clips, return_dict=False, output_hidden_states=states))
    assert_as_alone(output[0], stock, clips)


@pytest.mark.parametrize(
    "path",
    [
        "wav2vec2",
        "wav2vec2.feature_extractor",
        "wav2vec2.feature_extractor.conv_layers.0",
        "wav2vec2.feature_projection",
        "wav2vec2.encoder",
        "wav2vec2.encoder.pos_conv_embed",
        "wav2vec2.encoder.layers.1",
        "wav2vec2.encoder.layers.0.attention.q_proj",
        "lm_head",
    ],
)
def test_a_hook_sees_stocks_shapes_and_valid_values(native, path):
    stock, clips = stock_model(), noise(*LENGTHS)

    def watch(model, clips):
        seen = []
        with model.get_submodule(path).register_forward_hook(lambda _, args, out: seen.append(out)):
            logits = call(model, clips).logits
        [output] = seen
        return logits, (output if isinstance(output, torch.Tensor) else output[0]).cpu()

    model = swapped(stock, native)
    logits, found = watch(model, clips)
    assert_as_alone(logits, stock, clips)
    assert found.shape == watch(stock, clips)[1].shape
    alone = watch(stock, clips[1:])[1][0]
    torch.testing.assert_close(found[1, : alone.shape[0], : alone.shape[1]], alone, atol=1e-4, rtol=1e-4)
    assert "stock" not in backends(model).values()


def test_a_hook_may_change_a_layers_output_and_slows_only_that_layer(route):
    stock = stock_model("layer")
    stock.wav2vec2.encoder.layers[0].register_forward_hook(lambda _, args, output: output.flip(2))
    model = swapped(stock, route)
    assert_swapped_and_right(model, stock)
    assert [name for name, _ in route.launches].count("_attention") == route.triton
    assert backends(model)["attention[0]"] == "stock" != backends(model)["attention[1]"]


def test_a_layer_of_the_users_own_class_is_called(native):
    stock = stock_model()
    block = stock.wav2vec2.encoder.layers[1].feed_forward
    block.__class__ = type("Doubled", (type(block),), {"forward": lambda self, x: 2 * x})
    model = swapped(stock, native)
    assert_swapped_and_right(model, stock)
    assert "Doubled" in str(wk.explain(model))


@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flex_attention"])
def test_any_attention_implementation(native, implementation, tmp_path):
    stock = stock_model()
    stock.save_pretrained(tmp_path)
    model = Wav2Vec2ForCTC.from_pretrained(tmp_path, attn_implementation=implementation, use_kernels=False)
    assert_swapped_and_right(wk.apply(model).to(native.device), stock)


@pytest.mark.parametrize("offloaded", [None, "wav2vec2.encoder.layers.1", "wav2vec2.feature_extractor", "lm_head"])
def test_device_maps(native, offloaded, tmp_path):
    stock = stock_model()
    stock.save_pretrained(tmp_path)
    options = {"device_map": device_map(native, offloaded), "offload_folder": tmp_path / "offload"}
    model = wk.apply(Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=False, **options))
    assert any(weight.is_meta for weight in model.parameters()) == bool(offloaded)
    assert_swapped_and_right(model, stock)
    assert ("stock" in backends(model).values()) == bool(offloaded)
    clips = noise(*LENGTHS)
    expected = call(stock, clips, fill=0.0).logits
    torch.testing.assert_close(call(wk.revert(model), clips, fill=0.0).logits.cpu(), expected)


@kinds
@pytest.mark.parametrize(
    ("parts", "kernels"),
    [
        ("feature_encoder", {"_first_conv"}),
        (["positional_conv"], {"_convolve"}),
        (["attention"], {"_attention"}),
        (["attention", "feature_encoder", "positional_conv"], {"_first_conv", "_convolve", "_attention"}),
    ],
)
def test_chosen_parts_give_stocks_batched_result(route, kind, parts, kernels):
    stock, clips = stock_model(kind, num_hidden_layers=1), noise(*LENGTHS)
    model = swapped(stock, route, parts=parts)
    assert_as_batched(call(model, clips, fill=0.0).logits, stock, clips)
    ran = {name for name, _ in route.launches} & {"_first_conv", "_convolve", "_attention"}
    assert ran == (kernels if route.triton else set())
    assert {name for name, backend in backends(model).items() if backend != "stock"} == set(
        [parts] if isinstance(parts, str) else parts
    )
    assert_stock(wk.revert(model))


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize("path", ["lm_head", "wav2vec2.encoder.layers.0.feed_forward.output_dense"])
def test_a_module_that_mixes_frames_never_sees_two_clips_joined(native, path):
    stock = stock_model()
    linear = stock.get_submodule(path)
    stock.set_submodule(path, Recurrent(linear.in_features, linear.out_features, batch_first=True))
    model = swapped(stock, native)
    assert_swapped_and_right(model, stock)
    assert "Recurrent" in str(wk.explain(model))


def test_global_hooks_fire_as_in_stock():
    stock, counts = stock_model(), []
    for model in (stock, wk.apply(copy.deepcopy(stock))):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, *_, seen=seen: seen.append(type(module))):
            call(model, noise(*LENGTHS))
        counts.append(seen)
    assert counts[0] == counts[1]


def test_compiling_a_swapped_model_keeps_the_contract(native):
    stock = stock_model()
    assert_swapped_and_right(torch.compile(swapped(stock, native), backend="eager"), stock)


class Own(Wav2Vec2Model):
    def forward(self, rows):
        return super().forward(2 * rows)


def test_what_cannot_be_swapped_is_refused_and_unchanged():
    with pytest.raises(TypeError, match="Linear is not supported"):
        wk.apply(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="Own has a forward of its own"):
        wk.apply(stock_model(cls=Own))
    model = stock_model()
    with pytest.raises(ValueError, match=r"not \['atention'\]"):
        wk.apply(model, ["feature_encoder", "atention"])
    with pytest.raises(ValueError, match="group_norm must be"):
        wk.apply(model, group_norm="batch")
    assert_stock(model)
