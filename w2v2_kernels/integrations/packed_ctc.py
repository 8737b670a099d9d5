"""A CTC model from clips to logits with no padded tensor on either side."""

from typing import Any

from torch import Tensor

from ..nn.fusing import project
from ..packing import Audio, Layout
from . import stages


def packed_logits(model: Any, audio: Audio) -> tuple[Tensor, Layout]:
    """`[frames, tokens]` from a `Wav2Vec2ForCTC`, swapped or not, and where each clip's frames are."""
    hidden, _ = stages.run(
        model.wav2vec2, audio, max(audio.lengths), output_attentions=False, output_hidden_states=False
    )
    return project(model.lm_head, hidden.packed), hidden.layout
