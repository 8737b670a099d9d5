import torch
import torch.nn.functional as F
from torch import Tensor

from ...packing import Layout
from ..backend import to_float64
from .labels import Targets


def ctc_loss(
    logits: Tensor,
    layout: Layout | None,
    frames: tuple[int, ...],
    targets: Targets,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    dtype, device = torch.promote_types(logits.dtype, torch.float32), logits.device
    if not frames:
        nothing = logits.flatten()[:0].to(dtype)
        return nothing if reduction == "none" else nothing.sum()
    if layout is not None:
        logits = layout.unpack(logits, max(frames))[: len(frames)]
    if not logits.shape[1]:
        logits = F.pad(logits, (0, 0, 0, 1))  # PyTorch refuses an empty tensor.

    # In float32, sums of log-probabilities would leave a thousand times the error of the kernels.
    logits = to_float64(logits)
    if logits.is_cpu and logits.detach().sum().isfinite():
        log_probs = logits.log_softmax(-1)
    else:
        real = torch.arange(logits.shape[1]) < torch.tensor(frames)[:, None]
        log_probs = logits.where(real.to(logits.device)[..., None], 0).log_softmax(-1)
        # This changes no value. It makes the gradient at -inf zero, where PyTorch's is NaN.
        log_probs = F.threshold(log_probs, -torch.inf, -torch.inf)
    labels, counts = torch.tensor(targets.labels, device=logits.device), tuple(targets.counts.tolist())
    loss = F.ctc_loss(log_probs.transpose(0, 1), labels, frames, counts, blank, reduction, zero_infinity)  # type: ignore[arg-type]
    return loss.to(dtype).to(device)
