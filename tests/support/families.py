"""A tiny model of each family, in each of the forms that its checkpoints take."""

import torch
import transformers

from .models import stock_model

_WAVLM = {"num_buckets": 8, "max_bucket_distance": 6}
VARIANTS = {
    "hubert": ("Hubert", "group", {}),
    "hubert-large": ("Hubert", "layer", {}),
    "hubert-batch-norm": ("Hubert", "group", {"conv_pos_batch_norm": True, "feat_proj_layer_norm": False}),
    "unispeech": ("UniSpeech", "layer", {}),
    "unispeech-sat": ("UniSpeechSat", "group", {}),
    "data2vec-audio": ("Data2VecAudio", "layer", {"num_conv_pos_embeddings": 3, "conv_pos_kernel_size": 5}),
    "wavlm": ("WavLM", "group", _WAVLM),
    "wavlm-large": ("WavLM", "layer", _WAVLM),
}


def member(variant, head="ForCTC", **overrides):
    prefix, kind, settings = VARIANTS[variant]
    model = stock_model(kind, getattr(transformers, prefix + head), **settings | overrides)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_()
            module.running_var.uniform_(0.5, 2)
    return model
