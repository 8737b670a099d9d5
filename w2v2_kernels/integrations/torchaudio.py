"""The `forward` and `extract_features` of a swapped `torchaudio.models.Wav2Vec2Model`."""

from typing import Any

import torch
from torch import Tensor

from ..nn.fusing import is_intercepted, is_linear, project
from ..nn.unpadded import is_exporting
from ..packing import Audio, host_lengths
from . import exporting, routes
from .families import TORCHAUDIO
from .graphs import Graphs
from .heads import blank_row
from .stages import Frames, Stages

BLANK = 0
"""In all of torchaudio's speech recognisers."""


def forward(self: Any, waveforms: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    if is_exporting():
        return _exported(self, waveforms, lengths)
    stages = _stages(self, waveforms, lengths)
    counts = _frame_counts(stages.frames, lengths)
    if encoder_obstacle(self):
        rows = stages.encode_audio().rows()
        padded = TORCHAUDIO.encoder_mask(stages.encoder, stages.frames.mask(), rows) is not None
        frames = stages.frames.from_rows(self.encoder(rows, counts if padded else None))
    else:
        frames, _ = stages.outputs(Graphs.of(self))
    if self.aux is None:
        return frames.rows(), counts
    if not is_linear(self.aux):
        return _head(self.aux, frames.rows(), frames.mask()), counts
    logits = project(self.aux, frames.packed)
    return frames.holding(logits).rows(None if frames.mask() is None else blank_row(logits, BLANK)), counts


@torch.compiler.disable
def extract_features(
    self: Any, waveforms: Tensor, lengths: Tensor | None = None, num_layers: int | None = None
) -> tuple[list[Tensor], Tensor | None]:
    if is_exporting():
        return type(self).extract_features(self, waveforms, lengths, num_layers)
    layers = self.encoder.transformer.layers
    if num_layers is not None and not 0 < num_layers <= len(layers):
        raise ValueError(f"num_layers must be from 1 to {len(layers)}, not {num_layers}")
    stages = _stages(self, waveforms, lengths)
    frames = stages.project(stages.encode_audio())[0]
    if routes.encoder(TORCHAUDIO, self, False):
        rows = frames.rows()
        mask = TORCHAUDIO.encoder_mask(stages.encoder, frames.mask(), rows)
        states = stages.encoder.get_intermediate_outputs(rows, mask, num_layers)
        return [frames.from_rows(state).rows() for state in states], _frame_counts(frames, lengths)
    states, stream = [], stages.embed(frames)
    for layer in list(layers)[:num_layers]:
        state, stream = stages.through_rows(stages.layer(layer, stream)[0])
        states.append(state)
    return states, _frame_counts(frames, lengths)


def encoder_obstacle(model: Any) -> str | None:
    """For the module around the projection and the transformer, which `routes` does not know."""
    (cls,) = TORCHAUDIO.classes("Encoder")
    if is_intercepted(model.encoder) or type(model.encoder).forward is not cls.forward:
        return "encoder has a hook or a replaced forward"
    return None


def _stages(model: Any, waveforms: Tensor, lengths: Tensor | None) -> Stages:
    known = None if lengths is None else host_lengths(_whole_numbers(lengths))
    audio = Audio.from_rows(waveforms, known)
    if TORCHAUDIO.norm_sees_padding(model):
        audio = Audio.from_rows(waveforms)
    return Stages(model, audio, waveforms.shape[1], known)


def _whole_numbers(lengths: Tensor) -> Tensor:
    """Stock takes floats too, as from `relative_lengths * samples`."""
    lengths = torch.as_tensor(lengths)
    return lengths.long() if lengths.is_floating_point() else lengths


def _frame_counts(frames: Frames, lengths: Tensor | None) -> Tensor | None:
    return None if lengths is None else frames.layout.offsets.diff().to(torch.as_tensor(lengths))


def _head(aux: Any, rows: Tensor, real: Tensor | None) -> Tensor:
    """A linear head, wrapped or not, gives CTC logits. What any other makes of the zeros in the padding stays."""
    out = aux(rows)
    if real is None or not hasattr(aux, "in_features"):
        return out
    return out.where(real[:, :, None], blank_row(out, BLANK))


def _exported(model: Any, waveforms: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
    hidden, _ = exporting.run(model, waveforms, None if lengths is None else _whole_numbers(lengths))
    counts = None if lengths is None or hidden.real is None else hidden.real.sum(1).to(lengths.dtype)
    return hidden.rows() if model.aux is None else _head(model.aux, hidden.rows(), hidden.real), counts
