"""The parts of the real checkpoint that random weights cannot stand in for, with their real inputs, in 35 MB.

    python -m tests.support.excerpt DATA excerpt.pt

With W2V2_KERNELS_EXCERPT set to that file, the tests of real weights run on a machine that is offline.
"""

import sys
from pathlib import Path

import torch
from transformers import Wav2Vec2ForCTC

from bench.workloads import CHECKPOINT

from . import speech

PARTS = ("feature_extractor", "feature_projection", "encoder.pos_conv_embed", "encoder.layers.11")


@torch.no_grad()
def make(data):
    model = Wav2Vec2ForCTC.from_pretrained(CHECKPOINT, use_kernels=False).wav2vec2
    clips = sorted(speech.clips(data).values(), key=len)[5:65:12]
    inputs = []
    model.encoder.layers[11].register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].half()))
    for clip in clips:
        model(clip[None])
    weights = {name: weight.half() for name, weight in model.state_dict().items() if name.startswith(PARTS)}
    return {"weights": weights, "clips": [clip.half() for clip in clips], "last_layer_inputs": inputs}


if __name__ == "__main__":
    torch.save(make(Path(sys.argv[1])), sys.argv[2])
