"""The `forward` of a swapped base model: the one module that sees both the waveform and its mask."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, Wav2Vec2BaseModelOutput
from transformers.utils.generic import can_return_tuple
from transformers.utils.output_capturing import capture_outputs

from .. import ops
from ..nn.unpadded import is_exporting
from ..packing import Audio
from . import exporting
from .families import family_of
from .graphs import Graphs
from .stages import Frames, Stages


class Call:
    """What a swapped head tells the base model, and hears back, through the keyword arguments of the stock head.

    The lengths and the time mask here outrank the base model's own arguments, so a head can give its stock code others.
    It is no dataclass, because FSDP copies those among a module's arguments.
    """

    real: Tensor | None = None
    """Set by the base model: `[clips, frames]`, true on the clips' own output frames. None without padding."""
    frames: tuple[int, ...] = ()
    """Set by the base model: each clip's output frames."""

    def __init__(self, lengths: Any, mask_time_indices: Tensor | None = None) -> None:
        self.lengths, self.mask_time_indices = lengths, mask_time_indices


def read_lengths(input_values: Tensor, attention_mask: Tensor | None) -> Any:
    """Each clip's length in samples: a tuple, or for an exporter a tensor or None."""
    if is_exporting():
        return exporting.lengths_of(attention_mask)
    if not isinstance(input_values, Tensor) or input_values.dim() != 2:
        found = tuple(input_values.shape) if isinstance(input_values, Tensor) else type(input_values).__name__
        raise ValueError(f"input_values must be a tensor of shape [clips, samples], not {found}")
    clips, samples = input_values.shape
    if attention_mask is None:
        return (samples,) * clips
    # SpeechBrain's masks end with the longest clip. One that is far shorter than the audio counts frames, by mistake.
    if attention_mask.shape[:-1] != (clips,) or not samples // 100 <= attention_mask.shape[1] <= samples:
        raise ValueError(
            f"attention_mask must have the shape of input_values, {(clips, samples)}, not {tuple(attention_mask.shape)}"
        )
    return tuple(ops.mask_lengths(attention_mask))


def encode(model: Any, input_values: Tensor, call: Call, **kwargs: Any) -> tuple[Frames, Frames]:
    """The last hidden states and the normalised features, packed."""
    padded = family_of(model).norm_sees_padding(model)
    audio = Audio.from_rows(input_values, None if padded else call.lengths)
    stages = Stages(model, audio, input_values.shape[1], call.lengths, **kwargs)
    return stages.outputs(Graphs.of(model), call.mask_time_indices)


@can_return_tuple
def forward(
    self: Any,
    input_values: Tensor,
    attention_mask: Tensor | None = None,
    mask_time_indices: Tensor | None = None,
    w2v2_call: Call | None = None,
    **kwargs: Any,
) -> BaseModelOutput | Wav2Vec2BaseModelOutput:
    call = w2v2_call or Call(read_lengths(input_values, attention_mask), mask_time_indices)
    stages_out: list[Any] = []
    output = _record(self, input_values, call, stages_out, return_dict=True, **kwargs)
    hidden, features = stages_out
    if w2v2_call:
        w2v2_call.real = hidden.mask()
        w2v2_call.frames = hidden.layout.lengths if isinstance(hidden, Frames) else ()
    # Layers that ran as stock modules leave values in the padding.
    if (output.hidden_states or output.attentions) and (real := features.mask()) is not None:
        if output.hidden_states:
            output.hidden_states = tuple(zero_padding(state, real[:, :, None]) for state in output.hidden_states)
        if output.attentions:
            output.attentions = tuple(zero_padding(scores, real[:, None, :, None]) for scores in output.attentions)
    return output


@capture_outputs(tie_last_hidden_states=False)
def _record(self: Any, input_values: Tensor, call: Call, frames: list[Any], **kwargs: Any) -> Any:
    if is_exporting():
        frames += exporting.run(self, input_values, call.lengths, call.mask_time_indices, **kwargs)
    else:
        frames += encode(self, input_values, call, **kwargs)
    hidden, features = frames
    if not family_of(self).returns_features:
        return BaseModelOutput(last_hidden_state=hidden.rows())
    return Wav2Vec2BaseModelOutput(last_hidden_state=hidden.rows(), extract_features=features.rows())


def zero_padding(rows: Any, real: Tensor) -> Any:
    return None if rows is None else rows.where(real.to(rows.device), 0)
