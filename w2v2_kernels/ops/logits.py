"""What the ops on CTC logits ask of them."""

from torch import Tensor

from ..packing import Layout, Lengths, host_lengths


class NonFiniteLogits(ValueError):
    """A frame has no probabilities: a logit is NaN or +inf, or all are -inf."""

    def __init__(self, clip: int, frame: int) -> None:
        super().__init__(clip, frame)
        self.clip, self.frame = clip, frame

    def __str__(self) -> str:
        return f"the logits of clip {self.clip} are NaN or infinite at frame {self.frame}"


def check_logits(logits: Tensor, lengths: Lengths | Layout | None, blank: int) -> None:
    if logits.dim() != (2 if isinstance(lengths, Layout) else 3) or not logits.is_floating_point():
        raise ValueError(
            "logits must be floating-point, and [clips, frames, tokens] or, with a layout, [frames, tokens], "
            f"not {logits.dtype} {tuple(logits.shape)}"
        )
    if not 0 <= blank < logits.shape[-1]:
        raise ValueError(f"the blank is token {blank}, but the logits have {logits.shape[-1]} tokens")


def frame_counts(logits: Tensor, lengths: Lengths | Layout | None) -> tuple[int, ...]:
    """Each clip's frames, on the host, and known to fit `logits`."""
    if isinstance(lengths, Layout):
        lengths.check(logits)
        return lengths.lengths
    clips, width, _ = logits.shape
    known = (width,) * clips if lengths is None else host_lengths(lengths)
    if len(known) != clips or max(known, default=0) > width:
        raise ValueError(f"lengths {known} do not fit logits of shape {tuple(logits.shape)}: they count frames")
    return known
