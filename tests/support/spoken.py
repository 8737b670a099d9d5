"""Logits that say a text, and language models that know a few words."""

import json
from pathlib import Path

import torch

from . import arpa

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]


def frames(labels, *rows):
    """One clip. Each row is a label that is certain, or the probabilities of a few."""
    logits = torch.full((1, len(rows), len(labels)), -30.0)
    for frame, row in enumerate(rows):
        for label, probability in (row if isinstance(row, dict) else {row: 1.0}).items():
            logits[0, frame, labels.index(label)] = torch.tensor(probability).log()
    return logits


def say(labels, text, heard=None):
    """A frame for each character, then a blank, which is token 0. Where `heard` differs it is a little likelier."""
    pairs = zip(text.replace(" ", "|"), (heard or text).replace(" ", "|"), strict=True)
    return frames(labels, *(row for a, b in pairs for row in (a if a == b else {a: 0.4, b: 0.6}, labels[0])))


def write_lm(path, words):
    """A 2-gram model in which each word has a back-off weight. `words` may give each its log10 probability."""
    scores = words if isinstance(words, dict) else dict.fromkeys(words, -1.0)
    model = {("<unk>",): (-5.0, None), ("<s>",): (-99.0, 0.0), ("</s>",): (-1.0, None)}
    model |= {(word,): (score, 0.0) for word, score in scores.items()} | {("<s>", "</s>"): (-1.0, None)}
    Path(path).write_text(arpa.text(model), encoding="utf-8")
    return path


def add_lm(folder, labels, words, **weights):
    """Writes what `Wav2Vec2ProcessorWithLM` adds to a checkpoint, and returns the model's own folder."""
    own = folder / "language_model"
    own.mkdir(parents=True)
    write_lm(own / "2gram.arpa", words)
    (own / "unigrams.txt").write_text("".join(f"{word}\n" for word in words), encoding="utf-8")
    defaults = {"alpha": 0.5, "beta": 1.5, "unk_score_offset": -10.0, "score_boundary": True}
    (own / "attrs.json").write_text(json.dumps(defaults | weights))
    alphabet = [{"<pad>": "", "|": " ", "<unk>": "⁇"}.get(label, label) for label in labels]
    (folder / "alphabet.json").write_text(json.dumps({"labels": alphabet, "is_bpe": False}))
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "processor_class": "Wav2Vec2ProcessorWithLM"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").unlink(missing_ok=True)
    return own
