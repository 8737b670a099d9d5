"""SpeechBrain's wrapper gives each clip alone, and trains: `python -m tests.support.in_speechbrain FOLDER`.

This has a process of its own, since SpeechBrain's lazy modules break whatever later looks through `sys.modules`.
"""

import sys
from pathlib import Path

import torch
from speechbrain.integrations.huggingface.wav2vec2 import Wav2Vec2
from transformers import Wav2Vec2FeatureExtractor

import w2v2_kernels as wk

from .families import member
from .models import assert_as_alone, noise, pad, stock_model
from .spying import packed_runs


def check(stock, folder):
    stock.save_pretrained(folder)
    Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    wrapper = wk.apply(Wav2Vec2(str(folder), str(folder / "cache"), output_all_hiddens=True)).eval()

    # No clip fills its row, so the wrapper's mask is narrower than the audio.
    clips = noise(4000, 6000, 2000)
    with packed_runs() as runs:
        states = wrapper(pad(clips, 8000)[0], torch.tensor([0.5, 0.75, 0.25]))
    assert len(runs) == 2 and len(states) == 3
    assert_as_alone(states[1], stock, clips, lambda output: output.hidden_states[1], output_hidden_states=True)
    states.sin().sum().backward()
    assert wrapper.model.feature_extractor.conv_layers[0].conv.weight.grad.isfinite().all()


if __name__ == "__main__":
    torch.manual_seed(0)
    check(stock_model().wav2vec2, Path(sys.argv[1], "wav2vec2"))
    check(member("wavlm", "Model"), Path(sys.argv[1], "wavlm"))
