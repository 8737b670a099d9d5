"""The whole model, from `input_values` to logits, through `wk.apply`."""

import pytest
import torch

import w2v2_kernels as wk
from w2v2_kernels.parity import twin

from . import peers, workloads
from .measure import cpu, product_rate


def race_model(race, key, name, batch, dtype, device, rivals, graphs=False, **options):
    stock, lengths = workloads.stock_model(name, dtype, device), workloads.samples(batch)
    model = wk.apply(twin(stock), cuda_graphs=graphs)
    inputs = [workloads.audio(lengths, dtype, device) for _ in range(2)]

    # Each length costs the reference a search for convolution algorithms, so three clips stand for all.
    rows, checked = inputs[0][0], sorted({0, len(lengths) // 2, len(lengths) - 1})
    if graphs:
        model(*inputs[0])  # The next call is a replay.
    logits, frames = model(*inputs[0]).logits, workloads.frames(batch)
    parity = peers.parity(
        [logits[clip, : frames[clip]] for clip in checked],
        stock,
        lambda module, to: [module(rows[None, clip, : lengths[clip]].to(to)).logits[0] for clip in checked],
    )

    def figures(seconds):
        found = {"times_real_time": sum(workloads.SECONDS[batch]) / seconds}
        if key == "model.equal":
            rate = product_rate(dtype)
            found |= {
                "product_tflops": rate / 1e12,
                "of_ceiling": workloads.count_flop(stock.config, lengths) / rate / seconds,
            }
        return found

    sides = {"sdpa": stock, **rivals(stock, rows)}
    if batch == "mixed":
        sides["sdpa, sorted"] = peers.in_sorted_batches(stock, lengths, 8)
    sides = {label: lambda batch, side=side: side(*batch) for label, side in sides.items()}
    case = f"{name} {str(dtype).removeprefix('torch.')}" + f" {batch}" * (batch not in key) + ", graphs" * graphs
    race.run(key, case, lambda batch: model(*batch), sides, inputs, parity, extra=figures, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "graphs"), [("equal", False), ("mixed", False), ("single", False), ("single", True)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["base", "large", "1b"])
def test_half(race, name, dtype, batch, graphs):
    def rivals(stock, rows):
        found = {"eager": peers.eager(stock), "compile": peers.compiled(stock)}
        if batch == "single":
            found["sdpa, graph"] = peers.graphed(stock, rows)
        return found

    options = {"rounds": 40} if batch == "single" else {"rounds": 9, "memory": ["sdpa"]}
    race_model(race, f"model.{batch}", name, batch, getattr(torch, dtype), "cuda", rivals, graphs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", ["equal", "mixed"])
@pytest.mark.parametrize("name", ["base", "large"])
def test_float32(race, name, batch):
    race_model(race, "model.float32", name, batch, torch.float32, "cuda", lambda *_: {}, rounds=5)


@cpu
def test_cpu_mixed(race):
    race_model(race, "model.mixed", "base", "mixed", torch.float32, "cpu", lambda *_: {}, rounds=3)


@cpu
def test_cpu_single(race, tmp_path):
    import onnxruntime

    def rivals(stock, rows):
        path = tmp_path / "model.onnx"
        torch.onnx.export(
            stock, (rows,), path, input_names=["audio"], dynamic_axes={"audio": {1: "samples"}}, dynamo=False
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin after a call would take the cores from whichever side is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options)
        return {
            "eager": peers.eager(stock),
            "compile": peers.compiled(stock),
            "onnxruntime": lambda rows, mask: session.run(None, {"audio": rows.numpy()}),
        }

    race_model(race, "model.single", "base", "single", torch.float32, "cpu", rivals)
