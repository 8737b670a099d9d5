"""Small models, batches, and the comparison with stock on each clip alone."""

import copy

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

from w2v2_kernels.parity import compare

KINDS = {
    "group": {"feat_extract_norm": "group", "conv_bias": False, "do_stable_layer_norm": False},
    "layer": {"feat_extract_norm": "layer", "conv_bias": True, "do_stable_layer_norm": True},
}
TINY = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "conv_dim": (16,) * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "vocab_size": 12,
    "pad_token_id": 3,
}


def config(kind="group", **overrides):
    return Wav2Vec2Config(**TINY | KINDS[kind] | overrides)


def stock_model(kind="group", cls=Wav2Vec2ForCTC, **overrides):
    """A stock model in eval mode. Built from a config, it is one that `use_kernels` never touches."""
    return perturb(cls(config(kind, **overrides))).eval()


def perturb(module):
    """Fresh norms and biases are ones and zeros, and fresh attention is flat. All would hide mistakes."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() == 1 or "original0" in name:
                parameter += 0.2 * torch.randn_like(parameter)
            elif name.endswith(("_proj.weight", "_dense.weight")):
                parameter.normal_(std=parameter.shape[1] ** -0.5)
    return module


def noise(*lengths):
    return [torch.randn(length) for length in lengths]


def pad(clips, width=None, fill=torch.nan):
    """Right-padded rows and their mask."""
    width = width or max(map(len, clips))
    mask = torch.arange(width) < torch.tensor([len(clip) for clip in clips])[:, None]
    rows = torch.randn(len(clips), width) if fill == "noise" else torch.full((len(clips), width), fill)
    rows[mask] = torch.cat(clips)
    return rows, mask.long()


def assert_stock(module):
    """No module here has a `forward` of its own, so that what runs is the class's."""
    for child in module.modules():
        forward = child.__dict__.get("forward")
        assert forward is None or getattr(forward, "__func__", None) is type(child).forward


def assert_parity(ours, stock, exact, dtype=torch.float32):
    parity = compare(ours, stock, exact, dtype)
    assert parity.holds, parity


def both_precisions(stock, run, dtype=torch.float32, device="cpu"):
    """`run(module, dtype, device)` for a copy of `stock` in `dtype`, and for those same weights in float64."""
    assert_stock(stock)
    rounded = copy.deepcopy(stock).to(device, dtype)
    with torch.no_grad():
        return run(rounded, dtype, device), run(rounded.double(), torch.float64, device)


def assert_as_alone(rows, stock, clips, pick=lambda output: output[0], dtype=torch.float32):
    """Each of `rows` starts with what `stock` gives for its clip alone."""

    def alone(model, precision, device):
        return [pick(model(clip.to(device, dtype).to(precision)[None]))[0] for clip in clips]

    same, exact = both_precisions(stock, alone, dtype, rows[0].device)
    assert_parity([row[: len(clip)] for row, clip in zip(rows, exact, strict=True)], same, exact, dtype)
