"""Small models, batches, and the comparison with stock on each clip alone."""

import copy

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

import w2v2_kernels as wk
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
    return perturb(cls(cls.config_class(**TINY | KINDS[kind] | overrides))).eval()


def perturb(module):
    """Fresh norms and biases are ones and zeros, and fresh attention is flat. All would hide mistakes."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() == 1 or "original0" in name or "rel_pos" in name:
                parameter += 0.2 * torch.randn_like(parameter)
            elif name.endswith(("_proj.weight", "_dense.weight", "projection.weight", "lm_head.weight")):
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            elif "rel_attn_embed" in name:
                parameter.normal_()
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


def assert_as_alone(rows, stock, clips, pick=lambda output: output[0], dtype=torch.float32, **kwargs):
    """Each of `rows` starts with what `stock` gives for its clip alone."""

    def alone(model, precision, device):
        return [pick(model(clip.to(device, dtype).to(precision)[None], **kwargs))[0] for clip in clips]

    same, exact = both_precisions(stock, alone, dtype, rows[0].device)
    assert_parity([row[: len(clip)] for row, clip in zip(rows, exact, strict=True)], same, exact, dtype)


def assert_op(found, reference, *operands, dtype):
    """`found` against `reference(*operands)`, a stock computation, in the operands' `dtype` and in float64."""

    def exact(operand):
        if isinstance(operand, list | tuple):
            return [exact(item) for item in operand]
        return operand.double() if isinstance(operand, torch.Tensor) else operand

    assert_parity(found, reference(*operands), reference(*exact(operands)), dtype)


def swapped(stock, route, dtype=torch.float32, **options):
    route.require(dtype)
    return wk.apply(copy.deepcopy(stock).to(route.device, dtype), **options)


def call(model, clips, width=None, fill=torch.nan, **kwargs):
    """The model's output on a masked batch of `clips`, without gradients."""
    rows, mask = pad(clips, width, fill)
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), "cpu")
    with torch.no_grad():
        return model(rows.to(device), attention_mask=mask.to(device), **kwargs)


def assert_as_batched(rows, stock, clips):
    """`rows` is what `stock` gives for the masked, zero-padded batch, in its padding too."""
    batch, mask = pad(clips, fill=0.0)
    assert_parity(
        rows, *both_precisions(stock, lambda m, to, at: m(batch.to(at, to), mask.to(at))[0], device=rows.device)
    )


def backends(model):
    return {part.name: part.backend for part in wk.explain(model)}


def device_map(route, offloaded):
    """For a tiny CTC model: "auto", or everything on the route's device but one block, which is on disk."""
    blocks = ["masked_spec_embed", "feature_extractor", "feature_projection"]
    blocks += [f"encoder.{name}" for name in ("pos_conv_embed", "layer_norm", "dropout", "layers.0", "layers.1")]
    names = ["dropout", "lm_head", *(f"wav2vec2.{block}" for block in blocks if offloaded != "wav2vec2")]
    return (
        dict.fromkeys(names, route.device.index if route.triton else "cpu") | {offloaded: "disk"}
        if offloaded
        else "auto"
    )
