"""The CTC loss of raw logits, with the log-softmax fused in."""

import torch
from torch import Tensor

from ...packing import Layout, Lengths, is_traced
from .. import backend
from ..logits import check_logits, frame_counts
from . import plain
from .labels import Labels, read_targets, to_host


def ctc_loss(
    logits: Tensor,
    labels: Labels,
    lengths: Lengths | Layout | None = None,
    label_lengths: Lengths | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of each clip's labels, in float32, or in float64 for float64 logits.

    Labels and lengths are checked on the host. If they are there already nothing waits for the GPU, and if not, they
    cost one synchronisation together.

    Args:
        logits: `[clips, frames, tokens]`, or `[frames, tokens]` with a layout. Padding may hold anything, and gets a
            zero gradient.
        labels: `[clips, width]`, or every clip's end to end. A clip may have 16,384.
        lengths: Each clip's frames, or the layout. By default there is no padding.
        label_lengths: Each clip's number of labels. Without them, negative labels are skipped wherever they are.
        blank: The blank's token.
        reduction: "none", "sum", or "mean", which first divides each loss by its number of labels.
        zero_infinity: Labels that their clip cannot spell give zero loss and gradient, in place of inf and NaN.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    check_logits(logits, lengths, blank)
    if is_traced():
        counts = lengths.offsets.diff() if isinstance(lengths, Layout) else lengths
        given = [None if one is None else torch.as_tensor(one) for one in (counts, labels, label_lengths)]
        return torch.ops.w2v2_kernels.ctc_loss(logits, given[0], reduction, *given[1:], blank, zero_infinity, None)
    labels, lengths, label_lengths = to_host(labels, lengths, label_lengths)
    frames = frame_counts(logits, lengths)
    targets = read_targets(labels, label_lengths, len(frames), logits.shape[-1], blank)
    gpu = backend.choose(logits)
    if isinstance(gpu, str) or not frames:
        layout = lengths if isinstance(lengths, Layout) else None
        return plain.ctc_loss(logits, layout, frames, targets, blank, reduction, zero_infinity)
    from . import gradients, kernels

    arguments = gpu, logits.contiguous(), frames, targets, blank, reduction, zero_infinity
    if backend.needs_grad(logits):
        return gradients.CTCLoss.apply(*arguments)
    return kernels.forward(*arguments, keep=False)[0]
