"""The CTC loss, forward and backward, on a GPU."""

import pytest
import torch
import torch.nn.functional as F

import w2v2_kernels as wk
from w2v2_kernels.parity import compare

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
SIZES = {
    # Clips, then the frames and labels of the longest, and tokens.
    "fine-tuning": (18, 300, 90, 40),
    "long": (8, 1500, 450, 40),
    "subwords": (18, 300, 25, 5000),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("labels_on", ["host", "gpu"])
@pytest.mark.parametrize("size", SIZES)
def test_ctc_loss(race, size, labels_on, dtype):
    """Both sides get the same tensors. The blank is the last token, and clips are grouped by length."""
    clips, frames, width, tokens = SIZES[size]
    shares, blank = torch.linspace(1, 0.9, clips), tokens - 1
    lengths, counts = (frames * shares).long(), (width * shares).long()
    targets = [torch.randint(blank, (clips, width)), lengths, counts]
    if labels_on == "gpu":
        targets = [tensor.to(DEVICE) for tensor in targets]
    inputs = [torch.randn(clips, frames, tokens, device=DEVICE).to(getattr(torch, dtype)) for _ in range(3)]

    def with_gradient(loss):
        @torch.enable_grad()
        def step(logits):
            logits = logits.detach().requires_grad_()
            return torch.autograd.grad(loss(logits), logits)[0]

        return step

    @with_gradient
    def ours(logits):
        return wk.ctc_loss(logits, *targets, blank=blank)

    @with_gradient
    def theirs(logits):
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return F.ctc_loss(log_probs.transpose(0, 1), targets[0].to(DEVICE, non_blocking=True), *targets[1:], blank)

    parity = compare(ours(inputs[0]), theirs(inputs[0]), theirs(inputs[0].double()), inputs[0].dtype)
    case = f"{size} {dtype}, labels on the {labels_on}"
    race.run("ctc_loss", case, ours, {"eager": theirs}, inputs, parity, calls=20, memory=["eager"])
