"""The models and batches that are timed."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCTC, Wav2Vec2ForCTC

RATE = 16_000
CHECKPOINT = "facebook/wav2vec2-base-960h"
SECONDS = {
    "equal": [10] * 32,
    # The lengths of 32 LibriSpeech utterances. A third of their rectangle is audio.
    "mixed": [
        2.925, 9.505, 2.85, 23.335, 10.85, 4.705, 25.49, 7.83, 1.695, 2.92, 12.44, 2.23, 29.14, 4.165, 3.03, 7.51,
        28.41, 18.125, 2.755, 4.135, 8.37, 6.015, 3.03, 18.13, 2.47, 9.45, 4.04, 13.67, 2.115, 10.22, 3.765, 9.02,
    ],
    "single": [5],
    "grouped": [5.5 + clip / 17 for clip in range(18)],
}  # fmt: skip

_XLSR = {"feat_extract_norm": "layer", "conv_bias": True, "do_stable_layer_norm": True, "num_attention_heads": 16}
MODELS = {
    "base": {},
    "large": _XLSR | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24},
    "1b": _XLSR | {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 48},
    "2b": _XLSR | {"hidden_size": 1920, "intermediate_size": 7680, "num_hidden_layers": 48},
}
MODELS["mms"] = MODELS["1b"] | {"adapter_attn_dim": 16, "vocab_size": 154}
MODELS["wavlm"] = {"model_type": "wavlm"}
MODELS["data2vec-audio"] = {"model_type": "data2vec-audio"}
LOOKALIKES = {name: {"model_type": name} for name in ("hubert", "unispeech", "unispeech-sat")}
"""At base's size, where they make the very launches that it does."""
_OTHERS = {"base, 5,000 tokens": {"vocab_size": 5000}}


def random_model(name, **overrides):
    settings = {"model_type": "wav2vec2"} | (MODELS | LOOKALIKES | _OTHERS)[name] | overrides
    return AutoModelForCTC.from_config(AutoConfig.for_model(**settings)).eval()


def meta_model(name):
    """One layer of a full-size model, with no storage."""
    with torch.device("meta"):
        return random_model(name, num_hidden_layers=1).to("meta")


@functools.lru_cache(maxsize=1)
def stock_model(name, dtype, device):
    """SDPA where it has that, as users load it. Weights are seeded and random, but a CPU has base's real ones."""
    if device == "cpu" and name == "base":
        return Wav2Vec2ForCTC.from_pretrained(CHECKPOINT, use_kernels=False, dtype=dtype).requires_grad_(False)
    torch.manual_seed(0)
    with torch.device(device):
        return random_model(name).to(device, dtype).requires_grad_(False)


def samples(batch):
    return [round(seconds * RATE) for seconds in SECONDS[batch]]


def frames(batch):
    return [(length - 80) // 320 for length in samples(batch)]


def audio(lengths, dtype, device):
    """Zero-padded noise, and its mask if there is padding."""
    mask = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    rows = torch.randn(mask.shape, device=device).mul_(mask).to(dtype)
    return rows, None if min(lengths) == max(lengths) else mask.long()


def count_flop(config, lengths):
    """Multiplications and additions of the products and convolutions, on real frames only."""
    total, width = 0, config.hidden_size
    for length in lengths:
        inputs = 1
        for outputs, taps, stride in zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True):
            length = (length - taps) // stride + 1
            total += length * outputs * taps * inputs
            inputs = outputs
        positions = config.num_conv_pos_embeddings * width // config.num_conv_pos_embedding_groups
        layer = 4 * width + 2 * config.intermediate_size + 2 * length
        total += length * width * (inputs + positions + config.num_hidden_layers * layer + config.vocab_size)
    return 2 * total
