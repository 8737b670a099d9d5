"""`torch.export`, tracing and ONNX: one graph for any length and batch size, in which each clip is as alone."""

import copy

import pytest
import torch
from torch.export import Dim

import w2v2_kernels as wk

from .support.families import member
from .support.models import assert_as_alone, assert_as_batched, noise, pad, stock_model

ANY = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
MODELS = {
    "group": lambda: stock_model("group", num_hidden_layers=1),
    "adapter": lambda: stock_model("layer", num_hidden_layers=1, add_adapter=True, num_adapter_layers=2),
    "data2vec-audio": lambda: member("data2vec-audio", num_hidden_layers=1),
    "wavlm": lambda: member("wavlm"),
}
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


def example():
    return pad(noise(7000, 5000))


def session(model, path, inputs, dynamo):
    import onnx
    import onnxruntime

    names = ["input_values", "attention_mask"][: len(inputs)]
    axes = {name: {0: "clips", 1: "samples"} for name in names}
    options = {"dynamic_shapes": (ANY,) * len(inputs)} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model, inputs, path, input_names=names, dynamo=dynamo, verbose=False, **options)
    saved = onnx.load(path, load_external_data=False)
    assert {node.domain for node in saved.graph.node} == {""} and not saved.functions
    runtime = onnxruntime.InferenceSession(path)
    return lambda *given: torch.from_numpy(
        runtime.run(None, dict(zip(names, map(torch.Tensor.numpy, given), strict=True)))[0]
    )


@pytest.mark.parametrize("name", ["group", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])])
def test_export(name):
    stock, clips = MODELS[name](), noise(3000, 12_000, 800)
    shape = {0: Dim("clips", max=64), 1: Dim("samples", min=800, max=160_000)} if name == "group" else ANY
    program = torch.export.export(wk.apply(copy.deepcopy(stock)), example(), dynamic_shapes=(shape, shape))
    assert {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")} == {"aten"}
    logits = program.module()(*pad([*clips, torch.randn(100)])).logits.detach()
    assert_as_alone(logits[:3], stock, clips)
    assert (logits[2, 2:].softmax(1)[:, 3] == 1).all() and (logits[3].softmax(1)[:, 3] == 1).all()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_tracing_with_stocks_group_norm():
    stock, clips = MODELS["group"]().wav2vec2, noise(12_000, 3000, 800)
    model = wk.apply(copy.deepcopy(stock), group_norm="padded")
    traced = torch.jit.trace(model, pad(noise(7000, 5000), fill=0.0), strict=False, check_trace=False)
    rows = traced(*pad(clips, fill=0.0))["last_hidden_state"].detach()
    expected = stock(*pad(clips, fill=0.0))[0].detach()
    torch.testing.assert_close(rows[1, :9], expected[1, :9])
    assert not rows[1, 9:].any()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dynamo"), [("group", True), ("group", False), ("wavlm", True), ("adapter", False)])
def test_onnx(name, dynamo, tmp_path):
    stock, clips = MODELS[name](), noise(3000, 12_000, 800)
    run = session(wk.apply(copy.deepcopy(stock)), tmp_path / "model.onnx", example(), dynamo)
    assert_as_alone(run(*pad(clips)), stock, clips)


@pytest.mark.slow
def test_our_attention_implementation_exports_as_stock(tmp_path):
    stock, clips = MODELS["group"](), noise(3000, 12_000, 800)
    wk.register()
    model = copy.deepcopy(stock)
    model.set_attn_implementation("w2v2_kernels")
    ours, theirs = (session(side, tmp_path / "model.onnx", example(), False) for side in (model, stock))
    assert ours(*pad(clips, fill=0.0)).equal(theirs(*pad(clips, fill=0.0)))


@pytest.mark.slow
def test_onnx_without_a_mask(tmp_path):
    stock, clips = MODELS["group"](), noise(9000, 9000, 9000)
    run = session(wk.apply(copy.deepcopy(stock)), tmp_path / "model.onnx", (torch.randn(2, 7000),), False)
    assert_as_batched(run(torch.stack(clips)), stock, clips)


@pytest.mark.slow
def test_torchaudio():
    from .test_torchaudio import assert_as_alone, padded, tiny

    stock, clips = tiny("group"), noise(3000, 12_000, 800)
    model = wk.apply(copy.deepcopy(stock))
    program = torch.export.export(model, padded(noise(7000, 5000)), dynamic_shapes=(ANY, {0: Dim.DYNAMIC}))
    assert_as_alone(*program.module()(*padded(clips)), stock, clips)
