"""What each process of `test_distributed.py` runs: `torchrun -m tests.support.distributed ddp|fsdp`.

Each scenario takes a swapped model and a stock one through the same wrapping and the same calls. The exact results
come from stock in float64 and in one process.
"""

import copy
import itertools
import os
import sys
from collections import defaultdict
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_apply_ac, fsdp2_prepare_model
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from transformers import Wav2Vec2ForCTC, set_seed

import w2v2_kernels as wk
from w2v2_kernels.parity import compare

from .models import TINY, assert_stock, noise, stock_model
from .spying import packed_runs
from .training import STEADY, ctc_batch

RANK = int(os.environ["RANK"])
DEVICE = torch.device("cuda", RANK) if torch.cuda.device_count() > 1 else torch.device("cpu")
LENGTHS = [(16_000, 9000), (12_000, 20_000, 2000)]
"""Each rank's clips."""
LAYERS = 3
SETTINGS = STEADY | {"num_hidden_layers": LAYERS, "layerdrop": 0.5, "mask_time_prob": 0.2, "mask_time_length": 2}
SEEDS = [(0, 1), (2, 3)]
"""For each step, each rank's. In the second, layerdrop leaves a layer out on both ranks, and another on one alone."""


def ddp(model, half):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp2(model, half, units=lambda model: model.wav2vec2.encoder.layers):
    policy = fsdp.MixedPrecisionPolicy(half, torch.float32)
    for unit in (*units(model), model):
        fsdp.fully_shard(unit, mesh=init_device_mesh(DEVICE.type, (2,)), mp_policy=policy)
    return model


def fsdp1(model, half, policy=None, use_orig_params=True):
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=policy or ModuleWrapPolicy([layer_class(model)]),
        mixed_precision=half and fsdp.MixedPrecision(half, torch.float32),
        device_id=DEVICE,
        use_orig_params=use_orig_params,
    )


def layer_class(model):
    return next(type(module) for module in model.modules() if "feed_forward" in module._modules)


def torchs_checkpoints(model):
    """Inside each FSDP1 unit, as accelerate has them."""
    wrappers.apply_activation_checkpointing(model, auto_wrap_policy=ModuleWrapPolicy([layer_class(model)]))
    return model


def transformers_checkpoints(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def accelerates_fsdp2(model, half):
    """`Accelerator` shards only on accelerators, so this calls what `prepare` would.

    It takes a pre-norm encoder for a final norm, by its name, and stock fails on that. Post-norm models work.
    """
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=[layer_class(model).__name__],
        mixed_precision_policy=fsdp.MixedPrecisionPolicy(half, torch.float32),
        cpu_ram_efficient_loading=False,
    )
    plugin.set_auto_wrap_policy(model)
    model.get_input_embeddings = lambda: None  # accelerate asks for these, and a stock Wav2Vec2 model raises.
    accelerator = SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin), mixed_precision="no", device=DEVICE)
    return fsdp2_prepare_model(accelerator, fsdp2_apply_ac(accelerator, model))


def batch_of(rank, dtype=torch.float32):
    torch.manual_seed(rank)
    batch = ctc_batch(noise(*LENGTHS[rank]), DEVICE, fill=0.0)
    return batch | {"input_values": batch["input_values"].to(dtype)}


def backward(model, rank, seeds, dtype=torch.float32):
    """The CTC loss gets little weight: in float32, PyTorch's error varies tenfold with the logits' last bits."""
    batch = batch_of(rank, dtype)
    real = batch["attention_mask"][:, 399::320, None]
    probe = real * torch.randn(*real.shape[:2], TINY["vocab_size"]).to(DEVICE)
    set_seed(seeds[rank])
    output = model.train()(**batch)
    ((output.logits * probe).sum() + 0.01 * output.loss).backward()


def evaluate(model, dtype=torch.float32, **kwargs):
    """The logits and any hidden states, at the frames that every clip has."""
    with torch.no_grad():
        output = model.eval()(**batch_of(RANK, dtype), **kwargs)
    return [rows[:, :6] for rows in (output.logits, *(output.hidden_states or ()))]


def weights(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def whole_gradients(model):
    """By module. They take the weights' place, because every wrapper can gather those."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_() if parameter.grad is None else parameter.copy_(parameter.grad)
    gradients = defaultdict(list)
    for name, gradient in sorted(weights(model).items()):
        gradients[f"gradients of {name.rpartition('.')[0]}"].append(gradient)
    return gradients


def results_of(model, step, dtype=torch.float32):
    """Two steps with evaluations between them, and the packed runs of each of these calls."""
    found, counts = {}, []
    for name, call in {
        "first": partial(step, SEEDS[0]),
        "logits": partial(evaluate, model, dtype),
        "hidden states": partial(evaluate, model, dtype, output_hidden_states=True),
        "second": partial(step, SEEDS[1]),
    }.items():
        with packed_runs() as runs:
            if result := call():
                found[name] = result
        counts.append(len(runs))
    return found, counts


def exact_results(stock, layerdrop):
    model = copy.deepcopy(stock).double()
    model.config.layerdrop = layerdrop

    def step(seeds):
        for rank in range(2):
            backward(model, rank, seeds, torch.float64)

    found, _ = results_of(model, step, torch.float64)
    halves = {name: [gradient / 2 for gradient in gradients] for name, gradients in whole_gradients(model).items()}
    return found | halves


def layers_kept(seed, layerdrop):
    torch.manual_seed(seed)
    return [torch.rand([]).item() >= layerdrop for _ in range(LAYERS)]


def swap(stock, way):
    if way == "apply":
        return wk.apply(copy.deepcopy(stock), group_norm="padded")
    wk.register(group_norm="padded")
    stock = copy.deepcopy(stock)
    model = Wav2Vec2ForCTC.from_pretrained(None, config=stock.config, state_dict=stock.state_dict(), use_kernels=True)
    return model.to(DEVICE)


def check(wrap, *, kind="layer", half=None, runs=1, way="apply", frozen=False, stock_parts=(), before=lambda m: m):
    """`runs` is how often a step should run each layer packed, and `before` is done to the model before `wrap`."""
    torch.manual_seed(0)
    stock = stock_model(kind, **SETTINGS).to(DEVICE)
    models = swap(stock, way), copy.deepcopy(stock)
    for model in (stock, *models) if frozen else ():
        model.freeze_feature_encoder()
    ours, theirs = (wrap(before(model), half) for model in models)
    assert_stock(theirs)
    # Ranks that share the weights run every layer.
    layerdrop = SETTINGS["layerdrop"] if wrap is ddp else 0.0

    found, counts = results_of(ours, partial(backward, ours, RANK))
    same, stock_counts = results_of(theirs, partial(backward, theirs, RANK))
    report, saved = wk.explain(ours), copy.deepcopy(weights(ours))
    with packed_runs() as reverted_runs:
        reverted, expected = evaluate(wk.revert(ours)), evaluate(theirs)
    found, same = found | whole_gradients(ours), same | whole_gradients(theirs)

    exact = exact_results(stock, layerdrop)
    assert found.keys() == exact.keys()
    if isinstance(getattr(theirs, "wav2vec2", None), fsdp.FSDPModule):
        del exact["hidden states"]  # Stock then records none.
    results = {name: compare(found[name], same[name], exact[name], half or torch.float32) for name in exact}
    assert not (failed := {name: result for name, result in results.items() if not result.holds}), failed

    first, second = (runs * sum(layers_kept(seeds[RANK], layerdrop)) for seeds in SEEDS)
    assert (counts[0], counts[1], counts[3]) == (first, LAYERS * bool(runs), second), counts
    assert not any(stock_counts) and not reverted_runs
    assert {part.name for part in report if part.backend == "stock"} == set(stock_parts), report
    assert "quantised" not in repr(report), report
    torch.testing.assert_close(reverted, expected, rtol=0, atol=0)
    torch.testing.assert_close(saved, stock.state_dict(), rtol=0, atol=0, check_device=False)


def check_seeds():
    assert {sum(kept) for kept in zip(*(layers_kept(seed, 0.5) for seed in SEEDS[1]), strict=True)} >= {0, 1}


def every_block(model):
    base = model.wav2vec2
    return *base.encoder.layers, base.feature_extractor, base, model.lm_head


def by_size(least):
    return partial(fsdp1, policy=partial(size_based_auto_wrap_policy, min_num_params=least))


def hooked_fsdp1(model, half):
    def expect_rows(layer, inputs):
        assert inputs[0].dim() == 3

    model = fsdp1(model, half)
    for layer in model.wav2vec2.encoder.layers:
        layer.register_forward_pre_hook(expect_rows)
    return model


LAYER_PARTS, FRONT_PARTS = ["attention", "feed_forward"], ["feature_encoder", "positional_conv"]
HALF = torch.bfloat16
REENTRANT = partial(transformers_checkpoints, reentrant=True)
SCENARIOS = {
    "ddp": {
        "seeds": check_seeds,
        "plain": partial(check, ddp),
        "post-norm, use_kernels": partial(check, ddp, kind="group", way="use_kernels"),
        "transformers' checkpoints": partial(check, ddp, before=transformers_checkpoints, runs=2, frozen=True),
        "torch's checkpoints": partial(check, ddp, before=torchs_checkpoints, runs=2),
    },
    "fsdp": {
        **{
            f"{wrap.__name__}, {name}": partial(check, wrap, **options)
            for wrap, (name, options) in itertools.product(
                (fsdp2, fsdp1),
                {
                    "plain": {},
                    "post-norm, use_kernels, bfloat16": {"kind": "group", "way": "use_kernels", "half": HALF},
                    "transformers' checkpoints, bfloat16": {
                        "before": transformers_checkpoints,
                        "runs": 2,
                        "half": HALF,
                    },
                    "reentrant checkpoints, frozen": {"before": REENTRANT, "runs": 2, "frozen": True},
                }.items(),
            )
        },
        "fsdp2 around torch's checkpoints": partial(check, fsdp2, before=torchs_checkpoints, runs=2),
        "fsdp2 inside torch's checkpoints": partial(check, lambda *args: torchs_checkpoints(fsdp2(*args)), runs=2),
        "fsdp2 by accelerate": partial(
            check, accelerates_fsdp2, kind="group", half=HALF, runs=2, stock_parts=["lm_head"]
        ),
        "fsdp2 on other blocks too": partial(
            check, partial(fsdp2, units=every_block), half=HALF, stock_parts=["feature_encoder", "lm_head"]
        ),
        "fsdp1 around torch's checkpoints": partial(check, lambda *args: torchs_checkpoints(fsdp1(*args)), runs=2),
        "fsdp1 by size": partial(
            check, by_size(1000), half=HALF, runs=0, stock_parts=[*LAYER_PARTS, *FRONT_PARTS, "lm_head"]
        ),
        "fsdp1 with a hook on each unit": partial(check, hooked_fsdp1, runs=0, stock_parts=LAYER_PARTS),
        "fsdp1 with flat parameters": partial(check, partial(fsdp1, use_orig_params=False)),
    },
}


def main(family):
    torch.backends.cudnn.allow_tf32 = False
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", timeout=timedelta(seconds=180))
    for name, scenario in SCENARIOS[family].items():
        print(f"rank {RANK}: {name}", flush=True)
        scenario()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
