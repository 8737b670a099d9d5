"""Labels in any of their forms, checked and laid end to end on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...packing import Lengths, host_lengths

MAX_LABELS = 16_384
"""Per clip. The lattice of a longer transcript would take more than 8 GB."""

Labels = Sequence[int] | Sequence[Sequence[int]] | np.ndarray | Tensor


class Targets(NamedTuple):
    """Every clip's labels end to end, in int64, and how many each clip has."""

    labels: np.ndarray
    counts: np.ndarray


def to_host(*values: Any) -> list[Any]:
    """`values`, with the tensors that are on a GPU brought over in one copy, so that the host waits once."""
    found = list(values)
    away = [at for at, one in enumerate(values) if isinstance(one, Tensor) and not one.is_cpu]
    if len(away) > 1 and len({(values[at].device, values[at].is_floating_point()) for at in away}) == 1:
        joined = torch.cat([values[at].flatten() for at in away]).cpu()
        for at, part in zip(away, joined.split([values[at].numel() for at in away]), strict=True):
            found[at] = part.view(values[at].shape)
    return found


def read_targets(labels: Labels, label_lengths: Lengths | None, clips: int, tokens: int, blank: int) -> Targets:
    array = _integers(labels)
    if array.ndim == 1 and label_lengths is None:
        if clips > 1:
            raise ValueError(f"flat labels need label_lengths, to be shared out among {clips} clips")
        array = array[None][:clips]
    if array.ndim != 1 and (array.ndim != 2 or len(array) != clips):
        raise ValueError(f"labels must be flat or have a row for each of {clips} clips, not shape {array.shape}")

    if label_lengths is None:
        kept = array >= 0
        flat, counts = array[kept], kept.sum(1)
    else:
        counts = np.array(host_lengths(label_lengths), np.int64)
        fit = counts.sum() == len(array) if array.ndim == 1 else counts.max(initial=0) <= array.shape[1]
        if len(counts) != clips or not fit:
            raise ValueError(f"label_lengths {counts.tolist()} do not fit {clips} clips and labels of {array.shape}")
        flat = array if array.ndim == 1 else array[np.arange(array.shape[1]) < counts[:, None]]

    if (wrong := (flat < 0) | (flat >= tokens) | (flat == blank)).any():
        label, clip = flat[wrong.argmax()], counts.cumsum().searchsorted(wrong.argmax(), side="right")
        if label < 0:
            raise ValueError(f"clip {clip} has the negative label {label} within its label_lengths")
        cause = "is the blank" if label == blank else f"is past the vocabulary of {tokens} tokens"
        raise ValueError(f"clip {clip} has the label {label}, which {cause}")
    if counts.max(initial=0) > MAX_LABELS:
        raise ValueError(f"clip {counts.argmax()} has {counts.max()} labels, and the limit is {MAX_LABELS}")
    return Targets(flat, counts)


def _integers(labels: Any) -> np.ndarray:
    """Lists of unequal length are padded as `Trainer` pads them."""
    if isinstance(labels, Tensor):
        if labels.is_floating_point():
            raise ValueError(f"labels must be integers, not {labels.dtype}")
        labels = labels.cpu().numpy()
    elif isinstance(labels, Sequence) and labels and np.ndim(labels[0]):
        width = max(map(len, labels))
        labels = [[*row, *[-100] * (width - len(row))] for row in labels]
    array = np.asarray(labels)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"labels must be integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)
