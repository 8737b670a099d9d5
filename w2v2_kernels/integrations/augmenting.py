"""SpecAugment on packed frames. The masks are stock's draws for the padded batch, less the padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from ..packing import Layout, upload
from .families import family_of


def spec_augment(model: Any, x: Tensor, layout: Layout, width: int, mask_time_indices: Tensor | None) -> Tensor:
    """`width` is that of the padded batch. The lengths are on the host, so nothing here waits for the GPU."""
    config, lengths = model.config, np.array(layout.lengths)
    real = np.arange(width) < lengths[:, None]
    (cls,) = family_of(model).classes("Model")
    if getattr(model._mask_hidden_states, "__func__", None) is not cls._mask_hidden_states:
        # Someone's own masking expects rows, and writes in place.
        rows = layout.unpack(x, width).clone()
        return layout.pack(model._mask_hidden_states(rows, mask_time_indices, layout.mask(width)))
    if not getattr(config, "apply_spec_augment", True):
        return x

    masked = None
    if mask_time_indices is not None:
        given = torch.as_tensor(mask_time_indices)
        if given.shape != real.shape or given.dtype not in (torch.bool, torch.uint8):
            found = f"{given.dtype} {tuple(given.shape)}"
            raise ValueError(f"mask_time_indices must be bool, of shape {real.shape}, not {found}")
        masked = layout.pack(given.to(x.device, torch.bool)[:, :, None])
    elif model.training and config.mask_time_prob > 0:
        span, least = config.mask_time_length, config.mask_time_min_masks
        drawn = stock._compute_mask_indices(real.shape, config.mask_time_prob, span, torch.from_numpy(real), least)
        masked = upload(drawn[real][:, None], bool, x.device)
    if masked is not None:
        x = torch.where(masked, model.masked_spec_embed.to(x), x)

    if model.training and config.mask_feature_prob > 0:
        span, least = config.mask_feature_length, config.mask_feature_min_masks
        drawn = stock._compute_mask_indices((len(lengths), x.shape[1]), config.mask_feature_prob, span, None, least)
        by_frame = upload(drawn, bool, x.device).repeat_interleave(layout.offsets.diff(), 0, output_size=len(x))
        x = x.masked_fill(by_frame, 0)
    return x
