"""A CTC model from clips to logits with no padded tensor on either side."""

from typing import Any

import torch
from torch import Tensor

from ..nn.conv_stack import count_frames
from ..nn.fusing import project
from ..packing import Audio, Layout
from . import heads, stages
from .families import base_of
from .graphs import Graphs


def packed_logits(model: Any, audio: Audio, graphs: Graphs | None = None) -> tuple[Tensor, Layout]:
    """`[frames, tokens]` from a CTC model, swapped or not, and where each clip's frames are."""
    if heads.ctc_obstacle(model):
        return _clip_by_clip(model, audio)
    flags = {"output_attentions": False, "output_hidden_states": False}
    hidden, _ = stages.Stages(model.base_model, audio, max(audio.lengths), None, **flags).outputs(graphs)
    return project(model.lm_head, hidden.packed), hidden.layout


def _clip_by_clip(model: Any, audio: Audio) -> tuple[Tensor, Layout]:
    """A head that we do not know may mix frames, so it gets no more than one clip."""
    geometry = stages.conv_geometry(base_of(model))
    nothing = audio.samples.new_zeros(0, model.config.vocab_size, dtype=model.dtype)
    logits = [
        model(audio.clip(clip)[None].to(model.dtype))[0][0].to(nothing.device)
        if count_frames(length, *geometry)
        else nothing
        for clip, length in enumerate(audio.lengths)
    ]
    return torch.cat(logits), Layout([len(clip) for clip in logits], nothing.device)


def input_device(model: Any) -> torch.device:
    """Where the model computes. An offloaded one keeps its weights elsewhere."""
    if (device := model.device).type != "meta":
        return device
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((found for found in devices if found is not None), device))
