"""Count what each workload asks of a GPU, with no GPU. These are counts, and say nothing certain about time.

A launch is one of our Triton kernels, or a PyTorch operation that computes or copies on the device, which may be more
than one kernel. A wait is a read from the device. Bytes are those of each launch's operands, whatever the caches hold.
Stock is SDPA, or eager for WavLM, with attention and dropout fused as they are on CUDA.

python -m bench.count             # rewrites results/counts.json
python -m bench.count train base  # lists the launches of the workloads whose names have these words
"""

import json
import sys
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2FeatureExtractor

import w2v2_kernels as wk

from . import counting, records, workloads
from .counting import DEVICE

PATH = records.RESULTS / "counts.json"
HALF = torch.bfloat16
LABELS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]


@cache
def model(name, dtype):
    with torch.device(DEVICE):
        return workloads.random_model(name, layerdrop=0.0).to(DEVICE, dtype)


def sided(name, dtype, ours, **options):
    return wk.apply(model(name, dtype), **options) if ours else wk.revert(model(name, dtype))


def batch_of(batch, dtype):
    lengths = torch.tensor(workloads.samples(batch))
    mask = torch.arange(lengths.max()) < lengths[:, None]
    return torch.empty(mask.shape, dtype=dtype, device=DEVICE), None if mask.all() else mask.long().to(DEVICE)


def logits_of(batch):
    frames = workloads.frames(batch)
    return torch.empty(len(frames), max(frames), len(LABELS), dtype=HALF, device=DEVICE), torch.tensor(frames)


def forward(name, batch, ours, **options):
    run = torch.no_grad()(partial(sided(name, HALF, ours, **options), *batch_of(batch, HALF)))
    for _ in range(2 * ours):
        run()  # A graph is captured on the second call, and WavLM's buckets are made once.
    return run


def replayed(name, ours):
    """The graph counts as one launch, with all the bytes that it moves."""
    return forward(name, "single", ours, cuda_graphs=True) if ours else None


def train(checkpointing, ours):
    """Without the optimizer, which is the same for both."""
    trained, batch = sided("large", torch.float32, ours).train(), batch_of("grouped", torch.float32)
    trained.freeze_feature_encoder()
    trained.zero_grad()
    np.random.seed(0)  # For SpecAugment.
    trained.gradient_checkpointing_disable()
    if checkpointing:
        # The meta device has no generator for PyTorch's checkpointing to save.
        options = {} if ours else {"preserve_rng_state": False}
        trained.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False} | options)
    labels = torch.ones(18, 80, dtype=torch.long).to(DEVICE)

    def step():
        with counting.autocast(HALF):
            trained(*batch, labels=labels).loss.backward()

    return step


def greedy(ours):
    logits, lengths = logits_of("mixed")
    return partial(wk.CTCDecoder(LABELS).greedy, logits, lengths) if ours else lambda: logits.argmax(-1).tolist()


def ctc_loss(ours):
    logits, lengths = logits_of("grouped")
    labels, counts = torch.ones(18, 80, dtype=torch.long), torch.full((18,), 80)
    logits.requires_grad_()

    def stock():
        log_probs = logits.log_softmax(-1, dtype=torch.float32).transpose(0, 1)
        return F.ctc_loss(log_probs, labels.to(DEVICE), lengths, counts)

    return lambda: (wk.ctc_loss(logits, labels, lengths, counts) if ours else stock()).backward()


def align(ours):
    logits, lengths = logits_of("mixed")
    return partial(wk.CTCDecoder(LABELS).align, logits, lengths, ["A TEXT"] * len(lengths)) if ours else None


def transcribe(ours):
    if not ours:
        return None
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = Path(folder, "vocab.json")
        vocabulary.write_text(json.dumps({label: token for token, label in enumerate(LABELS)}))
        tokenizer = Wav2Vec2CTCTokenizer(str(vocabulary))
    processor = SimpleNamespace(tokenizer=tokenizer, feature_extractor=Wav2Vec2FeatureExtractor())
    transcriber = wk.Transcriber(sided("base", HALF, False), processor, batch_frames=2**15)
    return partial(transcriber, [np.zeros(length, np.float32) for length in workloads.samples("mixed")])


WORKLOADS = {
    **{
        f"model.{batch} {name}": partial(forward, name, batch)
        for batch in ("equal", "mixed", "single")
        for name in ("base", "large", "wavlm")
    },
    **{f"model.single {name}, graph": partial(replayed, name) for name in ("base", "large")},
    "train": partial(train, False),
    "train, checkpointing": partial(train, True),
    "greedy": greedy,
    "ctc_loss": ctc_loss,
    "align": align,
    "transcribe base": transcribe,
}
"""Each takes whether the side is ours, and gives the call to count if that side has one."""


def events(workload, side):
    """None are listed for a side that has no such call."""
    with counting.pretending() as ledger:
        run = workload(side == "ours")
        return ledger.during(run) if run else []


def by_side(name):
    return {side: listed for side in ("ours", "stock") if (listed := events(WORKLOADS[name], side))}


def totals(listed):
    kinds = Counter(event.kind for event in listed)
    return {kind: kinds[kind] for kind in ("triton", "other", "wait")} | {"bytes": sum(one.bytes for one in listed)}


def table():
    lines = [
        "| Workload | Our Triton + PyTorch launches | Stock's | Waits / stock's | MB of operands / stock's |",
        "| --- | --- | --- | --- | --- |",
    ]
    for name, sides in json.loads(PATH.read_text()).items():
        ours, stock = sides["ours"], sides.get("stock")
        waits = " / ".join(str(side["wait"]) for side in sides.values())
        moved = " / ".join(f"{side['bytes'] / 1e6:,.0f}" for side in sides.values())
        theirs = f"{stock['other']:,}" if stock else ""
        lines.append(f"| {name} | {ours['triton']} + {ours['other']} | {theirs} | {waits} | {moved} |")
    return "\n".join(lines)


def show(name):
    for side, listed in by_side(name).items():
        print(f"\n{name}, {side}: {totals(listed)}")
        for (kind, what), times in Counter(event[:2] for event in listed).items():
            moved = sum(event.bytes for event in listed if event[:2] == (kind, what))
            print(f"{times:6} {kind:7} {what:45} {moved / 1e6:10,.1f} MB")


if __name__ == "__main__":
    if words := sys.argv[1:]:
        for name in WORKLOADS:
            if any(word in name for word in words):
                show(name)
    else:
        counts = {name: {side: totals(one) for side, one in by_side(name).items()} for name in WORKLOADS}
        PATH.write_text(json.dumps(counts, indent=1) + "\n")
        print(table())
