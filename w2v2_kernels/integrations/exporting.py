"""A swapped model as `torch.export`, ONNX export and tracing see it.

Other runtimes have no packed layout and none of our kernels. They get the stock modules on padded rows, with the
padding hidden from them by standard operators, so that each clip still has the result that it would have alone.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn.unpadded import Unpadded
from .families import family_of
from .stages import both


class Padded(NamedTuple):
    """Stands in for `stages.Frames`. `real` is `[clips, frames]`, or None if every frame is audio."""

    values: Tensor
    real: Tensor | None

    def rows(self) -> Tensor:
        return self.values if self.real is None else self.values.masked_fill(~self.real[:, :, None], 0)

    def mask(self) -> Tensor | None:
        return self.real


def run(
    model: Any, rows: Tensor, lengths: Tensor | None, mask_time_indices: Tensor | None = None, **kwargs: Any
) -> tuple[Padded, Padded]:
    """The last hidden states and the normalised features of `[clips, samples]`."""
    family = family_of(model)
    rows = rows.to(next(model.feature_extractor.parameters()).dtype)
    by_clip = not family.norm_sees_padding(model)
    unpadded = None if lengths is None else Unpadded(rows.shape[1], lengths, norms=by_clip)

    def padded(values: Tensor) -> Padded:
        return Padded(values, unpadded.mask(values.shape[1], values.device) if unpadded else None)

    if unpadded and by_clip:
        rows = unpadded.zero_padding(rows[:, None])[:, 0]
    with unpadded or nullcontext():
        frames = family.call_feature_encoder(model.feature_extractor, rows, None)
        hidden, features = map(padded, both(family.projection(model)(frames)))
        x = hidden.rows()
        if hasattr(model, "_mask_hidden_states"):
            x = model._mask_hidden_states(x, mask_time_indices, hidden.real)
        x = family.call_encoder(family.encoder(model), x, hidden.real, **kwargs)
        if (adapter := model._modules.get("adapter")) is not None:
            x = adapter(x)
    return padded(x), features


def lengths_of(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else (mask != 0).to(torch.int64).sum(1)
