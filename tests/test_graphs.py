"""CUDA graphs: real ones on a GPU, and without one a recording that is as blind as they are."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch

import w2v2_kernels as wk
from w2v2_kernels.integrations import graphs

from .support import replaying
from .support.checkpoints import LABELS, local_processor, numbered, stock_text, talkative_model
from .support.families import member
from .support.models import assert_as_alone, call, noise, stock_model, swapped
from .support.routes import NAMES
from .support.spying import packed_runs

pytestmark = pytest.mark.parametrize("triton_route", [NAMES[1]], indirect=True)
SMALL = {
    "num_hidden_layers": 1,
    "conv_dim": (16, 16),
    "conv_kernel": (10, 3),
    "conv_stride": (5, 2),
    "num_feat_extract_layers": 2,
}
"""Ten samples a frame, which keeps the interpreter quick."""


@pytest.fixture
def route(triton_route, monkeypatch):
    if triton_route.interpreted:
        monkeypatch.setattr(graphs, "Recorder", replaying.Recorder)
        monkeypatch.setattr(graphs, "bucket", lambda frames, clips: wk.Capacity(12, 3))
    return triton_route


def warmed(stock, route):
    model = swapped(stock, route, cuda_graphs=True)
    for _ in range(2):
        call(model, noise(50, 60))
    return model


def replayed(model, clips):
    with packed_runs() as runs:
        output = call(model, clips)
    assert not runs
    return output[0]


@pytest.mark.parametrize("name", ["group", pytest.param("wavlm-large", marks=pytest.mark.slow)])
def test_one_graph_serves_other_lengths_and_never_shares_its_buffers(name, route):
    stock = stock_model(name, **SMALL).wav2vec2 if name == "group" else member(name, "Model", **SMALL)
    model, first, second = warmed(stock, route), noise(70, 20, 40), noise(45, 45)
    kept, other = replayed(model, first), replayed(model, second)
    assert_as_alone(kept, stock, first)
    assert_as_alone(other, stock, second)
    replayed(model, first)
    assert_as_alone(other, stock, second)
    assert not other.is_inference()
    assert "for up to" in wk.explain(model)[-1].reason


def test_edits_in_place_reach_the_graph(route):
    stock, clips = stock_model(**SMALL), noise(70, 40)
    model, changed = warmed(stock, route), stock_model(**SMALL)
    for parameter, new in zip(model.parameters(), changed.parameters(), strict=True):
        parameter.data.copy_(new)
    assert_as_alone(replayed(model, clips), changed, clips)


def _new_data(layer):
    layer.attention.v_proj.weight.data = layer.attention.v_proj.weight.data * 2


def _new_parameter(layer):
    layer.layer_norm.bias = torch.nn.Parameter(layer.layer_norm.bias + 1)


def _new_setting(layer):
    layer.final_layer_norm.eps = 1.0


def _new_child(layer):
    layer.feed_forward.intermediate_act_fn = torch.nn.ReLU()


def _hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize("change", [_new_data, _new_parameter, _new_setting, _new_child, _hook])
def test_other_changes_are_noticed(change, route):
    stock, clips = stock_model(**SMALL), noise(70, 40)
    model = warmed(stock, route)
    for side in (model, stock):
        change(side.wav2vec2.encoder.layers[0])
    assert_as_alone(call(model, clips).logits, stock, clips)


def test_a_failed_capture_spoils_nothing(route, monkeypatch):
    stock, clips = stock_model(**SMALL), noise(50, 60)
    model = swapped(stock, route, cuda_graphs=True)
    call(model, clips)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(graphs, "Recorder", mock.Mock(side_effect=torch.OutOfMemoryError))
        call(model, clips)
    call(model, clips), call(model, clips)
    assert_as_alone(replayed(model, clips), stock, clips)


def test_what_needs_python_gets_no_graph(route):
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    wide_first_layer = stock_model(**SMALL | {"conv_kernel": (32, 3)})
    for stock in (peft.get_peft_model(stock_model(**SMALL), settings).eval(), wide_first_layer):
        model, clips = warmed(stock, route), noise(90, 60)
        with packed_runs() as runs:
            assert_as_alone(call(model, clips).logits, stock, clips)
        assert runs


def test_gradients_hidden_states_and_copies_pass_the_graph_by(route):
    model, clips = warmed(stock_model(**SMALL), route), noise(50, 60)
    assert model(torch.stack(noise(50, 50)).to(route.device)).logits.requires_grad
    assert len(call(model, clips, output_hidden_states=True).hidden_states) == 2
    with packed_runs() as runs:
        call(copy.deepcopy(model), clips)
    assert runs


def test_a_transcriber_uses_graphs_by_itself(route, tmp_path):
    stock, processor = talkative_model(**SMALL), local_processor(tmp_path, numbered(LABELS))
    transcriber, clips = wk.Transcriber(copy.deepcopy(stock).to(route.device), processor), noise(100, 110, 120)
    transcriber(clips[0]), transcriber(clips[1])
    with packed_runs() as runs:
        assert transcriber(clips[2]).text == stock_text(stock, processor, clips[2]) != ""
    assert not runs


def test_buckets_hold_their_batches_and_are_few(triton_route):
    found = {(frames, clips): graphs.bucket(frames, clips) for frames in range(1, 4097) for clips in (1, 2, 5, 64)}
    for (frames, clips), capacity in found.items():
        assert frames <= capacity.frames <= max(frames + 63, 1.25 * frames) and clips <= capacity.clips < 4 * clips
    assert len(set(found.values())) == 80 and max(found.values()) == graphs.LARGEST


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_threads_streams_and_autocast(route, autocast):
    stock, batches = stock_model(), [noise(3000 + 700 * index, 9000) for index in range(24)]
    model, eager = swapped(stock, route, cuda_graphs=True), swapped(stock, route)

    def both(clips):
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", enabled=autocast):
            return call(model, clips).logits.cpu(), call(eager, clips).logits.cpu()

    with ThreadPoolExecutor(3) as pool:
        for found, expected in pool.map(both, batches * 3):
            torch.testing.assert_close(found, expected)
    with torch.autocast("cuda", enabled=autocast):
        replayed(model, batches[0])
