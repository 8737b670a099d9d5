"""What only a real GPU can show: large offsets, streams, devices, graphs, compiles and full-size tiles."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import w2v2_kernels as wk
from bench.workloads import MODELS
from w2v2_kernels.nn.conv_stack import encode_audio, read_convs
from w2v2_kernels.nn.encoder_layer import NO_DROPOUTS, Stream, post_norm_layer
from w2v2_kernels.nn.positional_conv import embed_positions
from w2v2_kernels.packing import Capacity

from .support.models import KINDS, assert_as_alone, assert_op, call, noise, pad, stock_model, swapped
from .support.routes import DTYPES
from .support.training import STEADY, alone, assert_trains_as_stock, ctc_batch, gradients

pytestmark = pytest.mark.gpu

BASE = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "conv_dim": (512,) * 7,
    "num_conv_pos_embeddings": 128,
    "num_conv_pos_embedding_groups": 16,
    "num_hidden_layers": 1,
}


@DTYPES
@pytest.mark.parametrize("name", ["base", "large", "mms", "2b"])
def test_full_width_models(native, name, dtype):
    stock = stock_model(**BASE | MODELS[name] | {"num_hidden_layers": 1})
    model, clips = swapped(stock, native, dtype), noise(400_000, 30_000, 170_000, 400, 250_000)
    assert {part.backend for part in wk.explain(model)} == {"triton"}
    logits = call(model, clips).logits
    assert_as_alone(logits, stock, clips, dtype=dtype)
    assert all(call(model, clips).logits.equal(logits) for _ in range(5)), "a result that moves is a race"


@pytest.mark.parametrize("kind", KINDS)
def test_default_tf32_switches(native, kind):
    torch.backends.cudnn.allow_tf32 = True
    stock, clips = stock_model(kind, **BASE), noise(100_000, 30_000)
    assert_as_alone(call(swapped(stock, native), clips).logits, stock, clips)
    assert {launch.get("PRECISION") for _, launch in native.launches} >= {"tf32", "tf32x3"}


@pytest.mark.parametrize("kind", KINDS)
def test_48_clips_of_30_seconds(native, kind):
    stock, clips = stock_model(kind, **BASE), noise(*[480_000] * 48)
    logits = call(swapped(stock, native, torch.float16), clips).logits
    assert_as_alone(logits[-1:], stock, clips[-1:], dtype=torch.float16)


@pytest.mark.parametrize("outputs", [4096, 4100], ids=["TMA", "pointers"])
def test_offsets_past_two_to_the_31(native, outputs):
    x, weight = native.randn(2**19 + 999, 64, dtype=torch.float16), native.randn(outputs, 64, dtype=torch.float16)
    wide = wk.ops.linear(x, weight, gelu=True)
    assert_op(wide[-9:], lambda x, w: torch.nn.functional.gelu(x @ w.T), x[-9:], weight, dtype=torch.float16)
    norm = wk.ops.Norm(*native.randn(2, outputs, dtype=torch.float16))
    assert wk.ops.layer_norm(wide, norm)[-9:].equal(wk.ops.layer_norm(wide[-9:].clone(), norm))


def test_a_side_stream(native):
    model = swapped(stock_model(), native)
    rows = pad(noise(5000, 5000))[0].cuda()
    with torch.no_grad():
        expected = model(rows).logits
        late, stream = torch.zeros_like(rows), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # A launch on any other stream would run before the audio arrives.
            torch.cuda._sleep(200_000_000)
            logits = model(late.copy_(rows)).logits
    stream.synchronize()
    assert logits.equal(expected)


def test_a_thread_that_has_not_used_the_gpu(native):
    x, weight = native.randn(9000, 512, dtype=torch.float16), native.randn(512, 512, dtype=torch.float16)
    expected = wk.ops.linear(x, weight, gelu=True).clone()
    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.Tensor, "new_empty")  # Poisoning the output would give the thread its context.
        assert pool.submit(wk.ops.linear, x, weight, gelu=True).result().equal(expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_second_gpu(native):
    stock, clips = stock_model(), noise(5000, 2000)
    logits = call(swapped(stock, native).to("cuda:1"), clips).logits
    assert torch.cuda.current_device() == 0 and logits.device.index == 1
    assert_as_alone(logits, stock, clips)


@pytest.mark.parametrize("kind", KINDS)
def test_new_sizes_need_no_compile_and_no_more_memory(native, kind, monkeypatch):
    model = swapped(stock_model(kind, **BASE), native, torch.bfloat16)
    call(model, noise(8000, 4000))
    compiles, held = [], []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiles.append(info["repr"]))
    for trial in range(200):
        call(model, noise(*torch.randint(400, 2000 * (trial + 1), (1 + trial % 17,)).tolist()))
        native.launches.clear()
        held.append(torch.cuda.memory_allocated())
    assert not compiles and max(held) - min(held) < 2**25


def count_waits(work):
    """For the GPU, once everything is compiled."""
    work()
    with pytest.warns(UserWarning) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_one_wait_for_the_gpu_with_a_mask_and_none_without(native):
    model, (rows, mask) = swapped(stock_model(), native), (x.cuda() for x in pad(noise(5000, 2000), fill=0.0))
    with torch.no_grad():
        assert count_waits(lambda: (model(rows, mask), model(rows))) == 1


def test_a_training_step_waits_only_for_the_mask_and_the_labels(native):
    model, batch = swapped(stock_model("layer"), native).train(), ctc_batch(noise(5000, 4000), native.device)
    model.gradient_checkpointing_enable()
    assert count_waits(lambda: gradients(model, lambda model: model(**batch).loss, torch.bfloat16)) == 2


@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["base", "large", "mms", "2b"])
def test_full_width_training(native, name, autocast):
    stock = stock_model(**BASE | MODELS[name] | STEADY | {"num_hidden_layers": 1}).train()
    model, batches = swapped(stock, native), [ctc_batch(noise(90_000, 3000, 50_000), native.device) for _ in range(3)]

    def ours(model, batch):
        return model(**batch).loss

    def theirs(stock, batch):
        return sum(output.loss for output in alone(stock, batch))

    assert_trains_as_stock(model, stock, ours, theirs, batches, autocast)
    first, *again = (gradients(model, lambda model: ours(model, batches[0]), autocast) for _ in range(4))
    # PyTorch's convolution gradients in float32 may add in any order.
    names = [name for name in first if "feature_extractor" not in name]
    assert all(other[name].equal(first[name]) for other in again for name in names), "a result that moves is a race"


def test_new_sizes_need_no_compile_in_training(native, monkeypatch):
    model, compiles = swapped(stock_model("layer", **BASE, layerdrop=0.0), native).train(), []

    def step(*lengths):
        batch = ctc_batch(noise(*lengths), native.device)
        gradients(model, lambda model: model(**batch).loss, torch.bfloat16)
        native.launches.clear()

    step(8000, 4000)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiles.append(info["repr"]))
    for trial in range(40):
        step(*torch.randint(4000, 100_000, (1 + trial % 7,)).tolist())
    assert not compiles


@torch.no_grad()
def test_a_graph_serves_any_layout_of_its_capacity(native):
    base = stock_model(**BASE).wav2vec2.to("cuda", torch.float16)
    samples = native.randn(200_000, dtype=torch.float16)

    def tables(*lengths):
        frames = [max(0, (length - 80) // 320) for length in lengths]
        return wk.Audio.from_packed(samples, lengths), wk.Layout(frames, "cuda", capacity=Capacity(640, 3))

    def run(audio, layout):
        x = base.feature_projection(encode_audio(read_convs(base.feature_extractor.conv_layers), audio, layout))[0]
        x = embed_positions(base.encoder.pos_conv_embed, x, layout, residual=True)
        return post_norm_layer(base.encoder.layers[0], Stream(x), layout, NO_DROPOUTS).x

    captured, other = tables(60_000, 70_000, 70_000), tables(9000, 150_000, 0)
    expected = run(*other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run(*captured)
    for target, source in zip(captured, other, strict=True):
        target.table.copy_(source.table)
    graph.replay()
    frames = sum(other[1].lengths)
    assert out[:frames].equal(expected[:frames]) and out[:frames].isfinite().all()
