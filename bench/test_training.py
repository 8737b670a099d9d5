"""A fine-tuning step: forward, CTC loss, backward and fused AdamW, with a frozen feature encoder."""

import copy

import pytest
import torch

import w2v2_kernels as wk
from w2v2_kernels.parity import compare

from . import workloads
from .measure import cpu

SETTINGS = {"ctc_loss_reduction": "mean", "layerdrop": 0.0}
"""Layerdrop would give the two sides different work. Dropout and SpecAugment are on, at the config's rates."""


def labelled(seconds, device):
    """Noise, with 14 labels a second."""
    lengths = [round(length * workloads.RATE) for length in seconds]
    rows, mask = workloads.audio(lengths, torch.float32, device)
    counts = (14 * torch.tensor(seconds, device=device)).long()
    labels = torch.randint(1, 32, (len(lengths), int(counts.max())), device=device)
    labels[torch.arange(labels.shape[1], device=device) >= counts[:, None]] = -100
    return {"input_values": rows, "attention_mask": mask, "labels": labels}


def autocast(model, dtype):
    return torch.autocast(model.device.type, dtype, enabled=dtype in (torch.float16, torch.bfloat16))


def trainer(model, dtype):
    """The last step's gradients are freed inside the next, so that its peak is measured above them."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)
    scaler = torch.amp.GradScaler(model.device.type, 256.0, enabled=dtype == torch.float16)

    @torch.enable_grad()
    def step(batch):
        optimizer.zero_grad()
        with autocast(model, dtype):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


@torch.enable_grad()
def gradients(model, batches, dtype):
    """Of every trained parameter on each batch, with randomness off."""
    found = []
    for batch in batches:
        with autocast(model, dtype):
            loss = model.eval()(**batch | {"input_values": batch["input_values"].to(model.dtype)}).loss
        found += torch.autograd.grad(256 * loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


def race_step(race, key, case, name, seconds, dtype, device, checkpointing, **options):
    stock = copy.deepcopy(workloads.stock_model(name, torch.float32, device)).requires_grad_()
    stock.config.update(SETTINGS)
    stock.freeze_feature_encoder()
    if device == "cpu":
        torch.nn.init.uniform_(stock.wav2vec2.masked_spec_embed)  # The checkpoint has none.
    model = wk.apply(copy.deepcopy(stock))

    # With no padding, stock's batch is the clips alone. Either side's error varies threefold from batch to batch.
    equal = [labelled([2, 2], device) for _ in range(4)]
    exact = gradients(copy.deepcopy(stock).double(), equal, None)
    parity = compare(gradients(model, equal, dtype), gradients(stock, equal, dtype), exact, dtype)
    del exact

    for side in (stock.train(), model.train()):
        if checkpointing:
            side.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    inputs = [labelled(seconds, device) for _ in range(2)]
    case += ", checkpointing" * checkpointing
    race.run(key, case, trainer(model, dtype), {"sdpa": trainer(stock, dtype)}, inputs, parity, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast(race, dtype, checkpointing):
    seconds = workloads.SECONDS["grouped"]
    race_step(race, "train", dtype, "large", seconds, getattr(torch, dtype), "cuda", checkpointing, memory=["sdpa"])


@pytest.mark.gpu
@pytest.mark.parametrize("batch", ["equal", "mixed"])
def test_float32(race, batch):
    """With checkpointing, without which stock's mixed batch does not fit."""
    case, seconds = f"large training step {batch}", workloads.SECONDS[batch]
    race_step(race, "model.float32", case, "large", seconds, torch.float32, "cuda", True, rounds=3)


@cpu
@pytest.mark.parametrize(("batch", "clips"), [("mixed", slice(-8, None)), ("grouped", slice(None, None, 5))])
def test_cpu(race, batch, clips):
    seconds = workloads.SECONDS[batch][clips]
    race_step(
        race, "train", f"base, {len(seconds)} {batch} clips", "base", seconds, torch.float32, "cpu", True, rounds=3
    )
