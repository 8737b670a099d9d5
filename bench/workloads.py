"""The models and batches that are timed."""

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

RATE = 16_000

_XLSR = {"feat_extract_norm": "layer", "conv_bias": True, "do_stable_layer_norm": True, "num_attention_heads": 16}
MODELS = {
    "base": {},
    "large": _XLSR | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24},
    "1b": _XLSR | {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 48},
    "2b": _XLSR | {"hidden_size": 1920, "intermediate_size": 7680, "num_hidden_layers": 48},
}
MODELS["mms"] = MODELS["1b"] | {"adapter_attn_dim": 16, "vocab_size": 154}


def meta_model(name):
    """One layer of a full-size model, with no storage."""
    with torch.device("meta"):
        return Wav2Vec2ForCTC(Wav2Vec2Config(**MODELS[name] | {"num_hidden_layers": 1})).to("meta").eval()
