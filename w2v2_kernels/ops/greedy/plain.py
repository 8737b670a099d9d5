from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PADDING = -100.0


class Spans(NamedTuple):
    """Runs by their rows in the whole batch. Frames with no probabilities have the token after the last."""

    tokens: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    confidences: np.ndarray


def spans(logits: Tensor, origins: np.ndarray, blank: int) -> Spans:
    """For `[frames, tokens]` logits in which clip `i` has the rows from `origins[i]` to `origins[i + 1]`."""
    logits = logits[: origins[-1]]
    best, token = logits.max(1)
    probability = logits.softmax(1, torch.promote_types(logits.dtype, torch.float32)).amax(1).float()
    token = token.masked_fill_(best == PADDING, blank).masked_fill_(probability.isnan(), logits.shape[1])
    tokens, bits = torch.stack([token.int(), probability.view(torch.int32)]).cpu().numpy()

    edge = np.zeros(len(tokens) + 1, bool)
    edge[1:-1] = tokens[1:] != tokens[:-1]
    edge[origins] = True
    edges = edge.nonzero()[0]
    starts, ends = edges[:-1], edges[1:]
    peaks = np.maximum.reduceat(bits.view(np.float32), starts)
    kept = tokens[starts] != blank
    return Spans(tokens[starts[kept]], starts[kept], ends[kept], peaks[kept])
