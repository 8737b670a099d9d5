"""Losses and gradients of whole models, against stock on each clip alone."""

import copy
from functools import partial

import torch

from w2v2_kernels.parity import compare

from .models import assert_stock, pad

DROPOUTS = ["hidden_dropout", "activation_dropout", "attention_dropout", "feat_proj_dropout", "final_dropout"]
STEADY = dict.fromkeys([*DROPOUTS, "layerdrop", "mask_time_prob"], 0.0)
"""A config with no randomness."""


def ctc_batch(clips, device="cpu", fill=torch.nan, vocabulary=12, blank=3):
    """With a label for every third frame, padded as a collator pads them."""
    rows, mask = pad(clips, fill=fill)
    counts = torch.tensor([len(clip) // 960 for clip in clips])
    labels = torch.randint(vocabulary - 1, (len(clips), int(counts.max())), generator=torch.Generator().manual_seed(0))
    labels = (labels + (labels >= blank)).where(torch.arange(labels.shape[1]) < counts[:, None], -100)
    return {"input_values": rows.to(device), "attention_mask": mask.to(device), "labels": labels.to(device)}


def alone(model, batch):
    """Each clip's output from a call of its own. Whatever has a row for each clip is cut to that row."""
    for clip, length in enumerate(batch["attention_mask"].sum(1).tolist()):
        own = {name: value[clip : clip + 1] for name, value in batch.items() if name != "attention_mask"}
        yield model(**own | {"input_values": own["input_values"][:, :length].to(next(model.parameters()).dtype)})


def gradients(model, loss_of, autocast=None):
    """The loss, and by name the gradient of each parameter that gets one."""
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=autocast is not None):
        loss = loss_of(model)
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_trains_as_stock(model, stock, ours, theirs, batches, autocast=None):
    """`ours(model, batch)` and `theirs(stock, batch)` are losses. Each parameter meets the tolerance rule by itself.

    Errors are pooled over the batches. On one, they are so much a matter of luck that stock in a batch fails
    against stock alone a third of the time.
    """
    assert_stock(stock)
    stock = copy.deepcopy(stock).to(next(model.parameters()).device)
    sides = (model, ours, autocast), (stock, theirs, autocast), (copy.deepcopy(stock).double(), theirs, None)
    runs = [[gradients(side, partial(loss, batch=batch), to) for side, loss, to in sides] for batch in batches]
    found, same, exact = runs[0]
    assert found.keys() == exact.keys() and len(found) > 1
    assert all(found[name].dtype == same[name].dtype for name in found)

    def judge(names):
        pooled = ([one[name] for one in side for name in names] for side in zip(*runs, strict=True))
        return compare(*pooled, autocast or next(model.parameters()).dtype)

    assert not (failed := {names: judge(names) for names in _judged_together(exact) if not judge(names).holds}), failed


def _judged_together(exact):
    """A gradient that is zero in theory, as that of a key's bias, is all rounding. It goes with its module's weight."""
    largest = max(float(gradient.abs().max()) for gradient in exact.values())
    for name, gradient in exact.items():
        vanishes = name.endswith("bias") and float(gradient.abs().max()) < 1e-12 * largest
        yield (name, name.removesuffix("bias") + "weight") if vanishes else (name,)
