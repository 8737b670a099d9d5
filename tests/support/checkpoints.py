"""Tiny checkpoints on disk, and what stock transformers makes of a clip with one."""

import json

import torch
from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2FeatureExtractor, Wav2Vec2Processor

from .models import stock_model

# The blank is at the tiny config's `pad_token_id`.
LABELS = ["A", "B", "|", "<pad>", *"CDEFGHIJ"]
SAMPLE_TEXT = "THIS IS A SMALL SAMPLE OF SPEECH MADE BY A MACHINE"


def numbered(labels):
    return {label: token for token, label in enumerate(labels)}


def talkative_model(kind="group", **overrides):
    """A random model's frames are much alike. Centring its logits makes the text depend on the audio."""
    model = stock_model(kind, **overrides)
    torch.nn.init.normal_(model.lm_head.weight)
    with torch.no_grad():
        model.lm_head.bias -= model(torch.randn(1, 16_000)).logits[0].mean(0)
    return model


def local_processor(folder, vocabulary, *, normalize=True, **tokenizer_options):
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **tokenizer_options)
    return Wav2Vec2Processor(Wav2Vec2FeatureExtractor(do_normalize=normalize), tokenizer)


def save(folder, model, *, normalize=True, vocabulary=None, **tokenizer_options):
    """Write a checkpoint, and return its processor."""
    model.save_pretrained(folder)
    processor = local_processor(folder, vocabulary or numbered(LABELS), normalize=normalize, **tokenizer_options)
    processor.save_pretrained(folder)
    return processor


def stock_text(model, processor, clip):
    values = processor.feature_extractor(clip.numpy(), sampling_rate=16_000, return_tensors="pt").input_values
    with torch.no_grad():
        return processor.tokenizer.batch_decode(model(values.to(model.device)).logits.argmax(2))[0]
