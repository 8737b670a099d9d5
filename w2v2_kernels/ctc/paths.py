"""Each clip's best path through its labels, from the back end that suits the clip."""

import numpy as np
import torch
from torch import Tensor

from ..ops import NonFiniteLogits, backend
from ..ops.align import Clips, Paths
from . import _native


def best_paths(logits: Tensor, frames: np.ndarray, labels: np.ndarray, counts: np.ndarray, blank: int) -> Paths:
    """For padded or packed `logits`. Clip `i` has the next `counts[i]` of the int32 `labels`, which fit its frames."""
    ends = frames.cumsum()
    starts = np.arange(len(frames)) * logits.shape[1] if logits.dim() == 3 else ends - frames
    clips, rows = Clips(starts, frames, counts.cumsum() - counts, counts), logits.detach().flatten(0, -2)
    gpu = backend.choose(rows) if frames.any() else "there is nothing to compute"
    table = _on_host(rows, clips, labels, blank) if isinstance(gpu, str) else _on_gpu(gpu, rows, clips, labels, blank)

    paths = Paths(table[0], table[1], table[2].view(np.float32))
    if (broken := (paths.heard == rows.shape[1]).nonzero()[0]).size:
        clip = int(ends.searchsorted(broken[0], side="right"))
        raise NonFiniteLogits(clip, int(broken[0] - ends[clip] + frames[clip]))
    return paths


def _on_host(rows: Tensor, clips: Clips, labels: np.ndarray, blank: int) -> np.ndarray:
    table = np.empty((3, clips.frames.sum()), np.int32)
    logits = rows.cpu().float().contiguous().numpy()
    _native.align(logits, np.stack(clips, 1), labels, blank, torch.get_num_threads(), table)
    return table


def _on_gpu(gpu: backend.Gpu, rows: Tensor, clips: Clips, labels: np.ndarray, blank: int) -> np.ndarray:
    from ..ops.align import kernels

    short = kernels.suits(clips)
    if short.all():
        return kernels.launch(gpu, rows.contiguous(), clips, labels, blank).cpu().numpy()

    table, on_gpu = np.empty((3, clips.frames.sum()), np.int32), short.repeat(clips.frames)
    if short.any():
        table[:, on_gpu] = _on_gpu(gpu, rows, clips.only(short), labels, blank)
    long = clips.only(~short)
    own = torch.cat([rows.narrow(0, *span) for span in zip(long.rows.tolist(), long.frames.tolist(), strict=True)])
    table[:, ~on_gpu] = _on_host(own, long._replace(rows=long.frames.cumsum() - long.frames), labels, blank)
    return table
