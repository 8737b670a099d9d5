"""One training step of a swapped model."""

import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.parametrize import register_parametrization
from transformers.models.wav2vec2.modeling_wav2vec2 import _sample_negative_indices

import w2v2_kernels as wk
from w2v2_kernels import ops
from w2v2_kernels.nn.recomputing import recomputed

from .support import routes
from .support.gradients import mask
from .support.models import KINDS, backends, noise, stock_model, swapped
from .support.training import DROPOUTS, STEADY, alone, assert_trains_as_stock, ctc_batch, gradients

kinds = pytest.mark.parametrize("kind", KINDS)
# With an option besides `use_reentrant` it is PyTorch's checkpointing that runs, and without one, ours.
checkpointing = pytest.mark.parametrize(
    "settings",
    [{"use_reentrant": False}, *({"use_reentrant": kind, "preserve_rng_state": False} for kind in (False, True))],
    ids=["ours", "non-reentrant", "reentrant"],
)
LENGTHS, FRAMES = (5200, 1500, 3300), (16, 4, 10)


def steady(kind="layer", cls=transformers.Wav2Vec2ForCTC, frozen=True, **overrides):
    model = stock_model(kind, cls, **STEADY | {"ctc_loss_reduction": "mean"} | overrides).train()
    if frozen:
        model.freeze_feature_encoder()
    return model


# The interpreter takes seconds for a step, so most of its tests are slow ones, and it runs in one grid order.
TRITON = pytest.param(routes.NAMES[1], marks=[] if torch.cuda.is_available() else pytest.mark.slow)


@pytest.fixture(params=["plain", TRITON])
def route(request, monkeypatch):
    return routes.Route(request.param, monkeypatch)


# For what lies around the encoder, one kind is enough on the kernels.
kinds_and_routes = pytest.mark.parametrize(
    ("kind", "route"),
    [*((kind, "plain") for kind in KINDS), pytest.param("layer", *TRITON.values, marks=TRITON.marks)],
    indirect=["route"],
)


def batches(route, lengths=LENGTHS, fill=torch.nan, **extras):
    """Each with new audio. `extras` are added to them, or if None, taken out."""
    made = (ctc_batch(noise(*lengths), route.device, fill) | extras for _ in range(4 if route.interpreted else 12))
    return [{name: value.to(route.device) for name, value in batch.items() if value is not None} for batch in made]


def loss_of(model, batch):
    return model(**batch | {"input_values": batch["input_values"].to(next(model.parameters()).dtype)}).loss


def assert_loss_as_alone(model, stock, labelled, autocast=None, combine=torch.mean):
    def theirs(stock, batch):
        return combine(torch.stack([output.loss for output in alone(stock, batch)]))

    assert_trains_as_stock(model, stock, loss_of, theirs, labelled, autocast)


def checkpointed(model, settings):
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=settings)
    return model


def seeded_step(model, batch, seed=1):
    torch.manual_seed(seed), np.random.seed(seed)
    return gradients(model, lambda model: model(**batch).loss)


@kinds
@pytest.mark.parametrize("route", routes.NAMES[:2], indirect=True)
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
def test_ctc(route, kind, autocast):
    route.require(autocast)
    stock = steady(kind, frozen=False)
    model = swapped(stock, route)
    assert_loss_as_alone(model, stock, batches(route), autocast)
    route.assert_ran("_attention", "_layer_norm_backward", "_activate", "_convolve", "_first_conv")
    assert set(backends(model).values()) == {"triton" if route.triton else "pytorch"}


@kinds_and_routes
@pytest.mark.parametrize("head", ["SequenceClassification", "XVector"])
def test_heads_with_a_label_per_clip(route, kind, head):
    sizes = {"num_labels": 3, "tdnn_dim": (8, 8), "tdnn_kernel": (2, 2), "tdnn_dilation": (1, 2)}
    cls = getattr(transformers, f"Wav2Vec2For{head}")
    stock = steady(kind, cls, use_weighted_layer_sum=True, xvector_output_dim=8, **sizes)
    labelled = batches(route, (5200, 2500, 3300), labels=torch.tensor([2, 0, 1]))
    assert_loss_as_alone(swapped(stock, route), stock, labelled)


@kinds_and_routes
def test_frame_classification(route, kind):
    stock = steady(kind, transformers.Wav2Vec2ForAudioFrameClassification, num_labels=3)
    labels = torch.randint(3, (len(FRAMES), max(FRAMES)), device=route.device)

    def ours(model, batch):
        return model(**batch, labels=F.one_hot(labels)).loss

    def theirs(stock, batch):
        logits = torch.cat([output.logits[0] for output in alone(stock, batch)])
        return F.cross_entropy(logits, torch.cat([row[:count] for row, count in zip(labels, FRAMES, strict=True)]))

    assert_trains_as_stock(swapped(stock, route), stock, ours, theirs, batches(route, labels=None))


@kinds_and_routes
def test_pre_training(route, kind):
    """Its diversity loss spans the batch, so the reference is stock on the batch, where a group norm sees padding."""
    sizes = {"codevector_dim": 8, "proj_codevector_dim": 8, "num_codevectors_per_group": 5, "mask_time_prob": 0.5}
    stock = steady(kind, transformers.Wav2Vec2ForPreTraining, frozen=False, **sizes)
    stock.quantizer.eval()  # In training it draws noise.
    masked = np.arange(16) % 2 * (np.arange(16) < np.array(FRAMES)[:, None]) > 0
    np.random.seed(0)
    negatives = torch.tensor(_sample_negative_indices(masked.shape, 3, masked)).long()
    extras = {"labels": None, "mask_time_indices": torch.tensor(masked), "sampled_negative_indices": negatives}
    model = swapped(stock, route, group_norm="padded")
    assert_trains_as_stock(model, stock, loss_of, loss_of, batches(route, fill=0.0, **extras))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("why", ["packed", "hidden states", "hook", "adapter"])
def test_the_loss_is_ours_on_every_route_of_the_head(native, monkeypatch, reduction, why):
    adapter = {"add_adapter": why == "adapter", "num_adapter_layers": 1, "adapter_stride": 1}
    stock = steady(ctc_loss_reduction=reduction, output_hidden_states=why == "hidden states", **adapter)
    model, calls, fused = swapped(stock, native), [], ops.ctc_loss
    if why == "hook":
        model.lm_head.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(ops, "ctc_loss", lambda *a: calls.append(a) or fused(*a))
    assert model(**batches(native)[0], return_dict=False)[0].shape == () and len(calls) == 1
    assert_loss_as_alone(model, stock, batches(native), combine=getattr(torch, reduction))


def test_labels_padded_with_the_blank_or_past_the_vocabulary(native):
    model, batch = swapped(steady(), native), batches(native)[0]
    labels = batch["labels"]
    assert model(**batch | {"labels": labels.where(labels >= 0, 3)}).loss.equal(model(**batch).loss)
    with pytest.raises(ValueError, match="12"):
        model(**batch | {"labels": labels.clamp(min=12)})


class GivenMasks(torch.overrides.TorchFunctionMode):
    """Stock's dropouts, on one clip, take these masks in turn. Its eager attention drops `[1, heads, frames, keys]`."""

    def __init__(self, dropouts):
        super().__init__()
        self.dropouts = list(dropouts)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not F.dropout:
            return func(*args, **kwargs or {})
        x, dropout = args[0], self.dropouts.pop(0)
        assert kwargs["p"] == dropout.rate
        rows = x[0].transpose(0, 1).flatten(0, 1) if x.dim() == 4 else x[0]
        kept = mask(dropout, *rows.shape)
        return x * (kept.unflatten(0, (-1, x.shape[1])).transpose(0, 1) if x.dim() == 4 else kept) / (1 - dropout.rate)


@kinds
def test_every_dropout_is_where_stock_has_it(route, monkeypatch, kind):
    rates = {name: 0.05 * (index + 1) for index, name in enumerate(DROPOUTS)}
    stock, drawn, draw = steady(kind, **rates), [], ops.Draws.__call__
    model = swapped(stock, route)
    stock.set_attn_implementation("eager")
    monkeypatch.setattr(ops.Draws, "__call__", lambda *a: drawn.append(draw(*a)) or drawn[-1])

    def theirs(stock, batch):
        with GivenMasks(drawn[-(3 + 4 * 2) :]) as given:
            (output,) = alone(stock, batch)
        assert not given.dropouts
        return output.loss

    assert_trains_as_stock(model, stock, loss_of, theirs, batches(route, [5200]))


RANDOM = dict.fromkeys(DROPOUTS, 0.2) | {"layerdrop": 0.3, "mask_time_prob": 0.3, "mask_time_length": 2}


@kinds
@checkpointing
def test_checkpointing_replays_every_draw(route, kind, settings):
    stock = steady(kind, num_hidden_layers=3, adapter_attn_dim=4, **RANDOM)
    batch = batches(route)[0]
    kept = seeded_step(swapped(stock, route), batch)
    replayed = seeded_step(checkpointed(swapped(stock, route), settings), batch)
    assert len(kept) > 20
    torch.testing.assert_close(replayed, kept)


@pytest.mark.parametrize("source", ["lora", "parametrisation"])
def test_checkpointing_replays_the_draws_of_other_modules(native, source):
    stock, batch = steady(), batches(native)[0]
    if source == "lora":
        settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, lora_dropout=0.5)
        stock = peft.get_peft_model(stock, settings).train()
    else:
        register_parametrization(stock.wav2vec2.encoder.layers[1].attention.v_proj, "weight", torch.nn.Dropout(0.5))
    replayed = seeded_step(checkpointed(swapped(stock, native), {"use_reentrant": False}), batch)
    torch.testing.assert_close(replayed, seeded_step(swapped(stock, native), batch))


def test_our_checkpointing_runs_again_for_each_backward_pass_and_frees_its_input():
    runs, weight = [], torch.randn(4, 4, requires_grad=True)

    def function(x, nothing):
        runs.append(nothing)
        return (x @ weight).sin()

    x = weight.exp()
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = recomputed(function, x, None).sum(), (x @ weight).sin().sum()
    (expected,) = torch.autograd.grad(expected, weight, retain_graph=True)
    storage = StorageWeakRef(x.untyped_storage())
    del x
    for again in (True, False):
        torch.testing.assert_close(torch.autograd.grad(found, weight, retain_graph=again)[0], expected)
    assert runs == [None] * 3 and storage.expired()


def test_draws_follow_the_seed(native):
    model, batch = swapped(steady(**dict.fromkeys(DROPOUTS, 0.2)), native), batches(native)[0]
    first, again, other = (seeded_step(model, batch, seed)["loss"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("frames", [(16, 4, 10), (9, 10, 11)])
def test_spec_augment_and_layerdrop_draw_as_stock_does(native, seed, frames):
    settings = {"mask_time_prob": 0.3, "mask_feature_prob": 0.2, "mask_feature_length": 3, "layerdrop": 0.4}
    stock = steady(num_hidden_layers=4, **settings).to(native.device)
    batch = ctc_batch(noise(*(320 * count + 80 for count in frames)), native.device, fill=0.0)
    ours, theirs = seeded_step(swapped(stock, native), batch, seed), seeded_step(stock, batch, seed)
    assert "wav2vec2.masked_spec_embed" in ours
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_a_users_own_masking_is_called(native):
    model = swapped(steady(), native)
    model.wav2vec2._mask_hidden_states = lambda rows, *_, **__: rows.zero_()
    first, second = (model(torch.randn(1, 2000, device=native.device)).logits for _ in range(2))
    assert first.equal(second)


def saved_bytes(model, batch, autocast=None):
    """What the forward pass leaves for the backward pass, apart from the parameters themselves."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        gradients(model, lambda model: model(**batch).loss, autocast)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def test_a_layer_keeps_24_bytes_a_channel_and_frame_and_a_frozen_feature_encoder_nothing(triton_route):
    batch = batches(triton_route)[0]
    settings = dict.fromkeys(DROPOUTS, 0.1) | {"intermediate_size": 128}

    def saved(**sizes):
        return saved_bytes(swapped(steady(**settings | sizes), triton_route), batch, torch.float16)

    values = 32 * sum(FRAMES)
    assert 24 <= (saved(num_hidden_layers=3) - saved()) / values < 25
    assert saved(conv_dim=(32,) * 6 + (16,)) == saved()


@checkpointing
def test_checkpointing_keeps_only_each_layers_input(native, settings):
    batch = batches(native)[0]
    deep, shallow = (checkpointed(swapped(steady(num_hidden_layers=count), native), settings) for count in (3, 2))
    saved = []

    def note(tensor):
        saved[-1] += tensor.nbytes
        return tensor

    for model in (deep, shallow):
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**batch)
    assert saved[0] - saved[1] == 2 * 4 * 32 * sum(FRAMES)


@kinds
@pytest.mark.parametrize("frozen", [False, True])
def test_the_gradient_reaches_a_gain_before_the_model(route, kind, frozen):
    class Filtered(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.gain, self.model = torch.nn.Parameter(1 + torch.rand(max(LENGTHS))), model

        def forward(self, input_values, **kwargs):
            return self.model(input_values * self.gain[: input_values.shape[1]], **kwargs)

    stock = Filtered(steady(kind, frozen=frozen))
    stock.model.wav2vec2.feature_extractor.eval()  # In training mode stock takes only a waveform that is a leaf.
    assert_loss_as_alone(swapped(stock, route).train(), stock, batches(route, fill=0.0))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["intermediate_dense", "output_dense", "out_proj"]], ids=str)
@pytest.mark.parametrize("checkpoint", [False, True])
def test_lora(route, targets, checkpoint):
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, modules_to_save=["lm_head"])
    stock = peft.get_peft_model(steady(), settings).train()
    model = swapped(stock, route)
    if checkpoint:
        checkpointed(model, {"use_reentrant": False})
    assert_loss_as_alone(model, stock, batches(route))
    route.assert_ran("_attention", "_layer_norm_backward")


def test_mms_adapters(route):
    stock = steady(adapter_attn_dim=4)
    stock.freeze_base_model()
    for parameter in stock._get_adapters().values():
        parameter.requires_grad_()
    assert_loss_as_alone(swapped(stock, route), stock, batches(route))


def test_an_overflow_reaches_the_scaler(route):
    model, batch = swapped(steady(**dict.fromkeys(DROPOUTS, 0.1)), route), batches(route)[0]
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for scale, overflows in ((2.0**30, True), (4.0, False)):
        before, scaler = copy.deepcopy(model.state_dict()), torch.amp.GradScaler(route.device.type, init_scale=scale)
        gradients(model, lambda model, scaler=scaler: scaler.scale(model(**batch).loss), torch.float16)
        scaler.step(optimizer)
        scaler.update()
        unchanged = all(weight.equal(before[name]) for name, weight in model.state_dict().items())
        assert unchanged == overflows == (scaler.get_scale() < scale)
        # Every layer must hear of it, or a rank that holds only some of them would step.
        assert model.wav2vec2.feature_projection.projection.weight.grad.isfinite().all() != overflows


@kinds
def test_swapped_parts_train_as_stock_does_in_a_batch(route, kind):
    stock = steady(kind, frozen=False)
    model = swapped(stock, route, parts=["feature_encoder", "positional_conv", "attention"])
    assert_trains_as_stock(model, stock, loss_of, loss_of, batches(route, fill=0.0))
    route.assert_ran("_first_conv", "_convolve", "_attention")


def test_a_dropout_of_another_kind_is_called(native):
    model = swapped(steady(), native)
    model.wav2vec2.encoder.layers[1].dropout = torch.nn.Dropout1d(0.5)
    assert backends(model)["attention[1]"] == "stock" != backends(model.eval())["attention"]


def test_torch_func_takes_the_plain_forms(triton_route):
    x, norm = triton_route.randn(5, 8), wk.ops.Norm(*triton_route.randn(2, 8))
    found = torch.func.grad(lambda x: wk.ops.layer_norm(x, norm).sin().sum())(x)
    torch.testing.assert_close(found, torch.func.grad(lambda x: F.layer_norm(x, (8,), *norm).sin().sum())(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_weights(route, dtype):
    stock = steady().to(dtype)
    rounded = [batch | {"input_values": batch["input_values"].to(dtype)} for batch in batches(route)]
    assert_loss_as_alone(swapped(stock, route, dtype), stock, rounded)


def test_a_second_derivative_is_refused_and_never_taken_for_zero(triton_route):
    x = triton_route.randn(5, 8).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ops.activate(x, gelu=True).sum(), x, create_graph=True)


@pytest.mark.parametrize("autocast", [None, torch.float16], ids=str)
def test_logits_may_be_edited_in_place(route, autocast):
    model, batch = swapped(steady(hidden_act="silu"), route), batches(route, [2000])[0]
    model.wav2vec2.encoder.layers[0].feed_forward.intermediate_act_fn = torch.nn.SiLU(inplace=True)

    def edited(model):
        model(batch["input_values"]).logits.div_(2)
        output = model(**batch)
        output.logits[..., 0] = -1e4
        return output.loss

    expected = gradients(model, lambda model: model(**batch).loss, autocast)
    torch.testing.assert_close(gradients(model, edited, autocast), expected, rtol=0, atol=0)


@kinds
def test_the_loss_has_a_gradient_for_each_hidden_state(native, kind):
    stock, batch = steady(kind).to(native.device), batches(native, [5200])[0]
    outputs = (model(**batch, output_hidden_states=True) for model in (swapped(stock, native), stock))
    ours, theirs = (torch.autograd.grad(output.loss, output.hidden_states) for output in outputs)
    torch.testing.assert_close(ours, theirs)


def test_masks_and_labels_in_the_other_forms_that_stock_takes(native):
    model, batch = swapped(steady(mask_time_prob=0.1), native), batches(native)[0]
    masked = torch.rand(len(FRAMES), max(FRAMES)) < 0.3
    expected = model(**batch, mask_time_indices=masked).loss
    for mask_form, labels in ((masked.numpy(), batch["labels"].float()), (masked.byte(), batch["labels"][:, None])):
        assert model(**batch | {"labels": labels}, mask_time_indices=mask_form).loss == expected
