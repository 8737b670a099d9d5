"""The counts of launches, which need no GPU."""

import json

import pytest
import torch
import torch.nn.functional as F

import w2v2_kernels as wk
from bench import count, counting
from bench.counting import DEVICE, Event

from .support.models import stock_model


def test_the_ledger_tells_launches_views_and_waits_apart():
    with counting.pretending() as ledger:
        x, mask = torch.empty(6, 8, device=DEVICE), torch.tensor([[1, 1, 0], [1, 0, 0]]).to(DEVICE)
        assert ledger.during(lambda: x.T[:4].unsqueeze(0)) == []
        assert ledger.during(lambda: x + x[:1].expand(6, 8)) == [Event("other", "add", 192 + 32 + 192)]
        assert [event.kind for event in ledger.during(lambda: mask.sum(1).tolist())] == ["other", "wait"]
        assert mask.sum(1).tolist() == wk.ops.mask_lengths(mask) == [2, 1]
        launches = ledger.during(lambda: wk.ops.linear(x, torch.empty(16, 8, device=DEVICE), gelu=True))
        assert launches == [Event("triton", "_product", 192 + 512 + 384)]
    assert not x.is_cuda and F.linear is torch._C._nn.linear


def test_a_checkpoints_second_run_leaves_out_the_last_product():
    def products(checkpointing):
        model = wk.apply(stock_model("layer", layerdrop=0.0).to(DEVICE)).train()
        if checkpointing:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        model.freeze_feature_encoder()
        with counting.pretending() as ledger, counting.autocast(torch.bfloat16):
            events = ledger.during(lambda: model(torch.empty(2, 8000, device=DEVICE)).logits.sum().backward())
        return [event.name for event in events].count("addmm")

    layers, of_four_products = 2, 3
    assert products(True) - products(False) == layers * of_four_products


@pytest.mark.parametrize(
    "name",
    [name if name == "model.single base" else pytest.param(name, marks=pytest.mark.slow) for name in count.WORKLOADS],
)
def test_no_workload_asks_for_more_than_is_published(name):
    """After a change that needs more, run `python -m bench.count`."""
    published = json.loads(count.PATH.read_text())[name]["ours"]
    found = count.totals(count.events(count.WORKLOADS[name], "ours"))
    assert 0 < found["bytes"] <= 1.01 * published["bytes"]
    assert all(found[kind] <= published[kind] for kind in ("triton", "other", "wait")), found
    assert f"| {name} | {published['triton']} + {published['other']} |" in count.table()
