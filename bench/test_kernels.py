"""Each kernel by itself, on a GPU."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import Wav2Vec2Config, Wav2Vec2CTCTokenizer
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock
from transformers.models.wavlm.modeling_wavlm import WavLMAttention

import w2v2_kernels as wk
from w2v2_kernels.parity import compare

from . import peers, workloads

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", ["bfloat16", "float16"])]
models = pytest.mark.parametrize("name", ["base", "large", "1b"])


def randn(*shape, dtype, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).to(getattr(torch, dtype))


def race_module(race, key, case, ours, theirs, inputs, calls):
    ours.load_state_dict(theirs.state_dict())
    ours, theirs = ours.to(inputs[0]), theirs.to(inputs[0]).eval()
    parity = peers.parity(ours(inputs[0])[-2:], theirs, lambda module, to: module(inputs[0][-2:].to(to)))
    race.run(
        key, case, ours, {"eager": theirs, "compile": torch.compile(theirs, dynamic=False)}, inputs, parity, calls=calls
    )


@pytest.mark.parametrize("name", ["base", "large"])
def test_feature_encoder(race, name, dtype):
    config = Wav2Vec2Config(**workloads.MODELS[name])
    modules = wk.nn.FeatureEncoder(config), stock.Wav2Vec2FeatureEncoder(config)
    race_module(race, "feature_encoder", f"{name} {dtype}", *modules, randn(2, 32, 160_000, dtype=dtype), calls=2)


@models
def test_positional_conv(race, name, dtype):
    config = Wav2Vec2Config(**workloads.MODELS[name])
    modules = wk.nn.PositionalConv(config), stock.Wav2Vec2PositionalConvEmbedding(config)
    inputs = randn(4, 32, 499, config.hidden_size, dtype=dtype)
    race_module(race, "positional_conv", f"{name} {dtype}", *modules, inputs, calls=8)


@pytest.mark.parametrize("batch", ["equal", "mixed"])
@pytest.mark.parametrize("head", [64, 80, 120])
def test_attention(race, head, batch, dtype):
    lengths = workloads.frames(batch)
    layout, width = wk.Layout(lengths, "cuda"), max(lengths)
    # Each side gets its operands in the form it wants: packed, or padded with heads first.
    inputs = [
        (qkv.unbind(), [layout.unpack(x.flatten(1), width).unflatten(2, (16, head)).transpose(1, 2) for x in qkv])
        for qkv in randn(2, 3, layout.frames, 16, head, dtype=dtype)
    ]

    def first_clip(to):
        return F.scaled_dot_product_attention(*(x[:1, :, : lengths[0]].to(to) for x in inputs[0][1]))[0].transpose(0, 1)

    def cudnn(operands):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*operands[1])

    mask = layout.mask(width)[:, None, None].expand(-1, 1, width, -1) if batch == "mixed" else None
    rivals = {
        "sdpa": lambda operands: F.scaled_dot_product_attention(*operands[1], mask),
        "varlen_attn": lambda operands: varlen_attn(*operands[0], layout.offsets, layout.offsets, width, width),
    } | ({"cudnn": cudnn} if batch == "equal" else {})
    found = wk.ops.attention(*inputs[0][0], layout)[: lengths[0]]
    parity = compare(found, first_clip(found.dtype), first_clip(torch.float64), found.dtype)
    ours = lambda operands: wk.ops.attention(*operands[0], layout)  # noqa: E731
    race.run("attention", f"head {head} {dtype} {batch}", ours, rivals, inputs, parity, calls=20)


@pytest.mark.parametrize("batch", ["equal", "mixed"])
@pytest.mark.parametrize("work", ["forward", "training"])
def test_attention_with_bias(race, work, batch, dtype):
    """As in a layer of WavLM large. The peers are handed the position bias, which stock makes once for all layers."""
    lengths, heads, training = workloads.frames(batch), 16, work == "training"
    layout, width = wk.Layout(lengths, "cuda"), max(lengths)
    module = WavLMAttention(heads * 64, heads).to("cuda", getattr(torch, dtype))
    buckets = module._relative_positions_bucket(torch.arange(-module.max_distance, module.max_distance + 1))
    table = module.rel_attn_embed(buckets.cuda()).T.float().contiguous().detach()
    positions = module.compute_bias(width, width).repeat(len(lengths), 1, 1, 1).detach()
    padding = torch.where(layout.mask(width), 0, -torch.inf).to(positions)[:, None, None]

    def operands():
        packed = [*randn(3, layout.frames, heads, 64, dtype=dtype), 1 + torch.rand(layout.frames, heads, device="cuda")]
        padded = [layout.unpack(x.flatten(1), width).unflatten(2, (heads, -1)).transpose(1, 2) for x in packed]
        sides = [*packed, table], [*(x.to(positions).contiguous() for x in padded), positions]
        return [[x.detach().requires_grad_(training) for x in side] for side in sides]

    def ours(q, k, v, gate, table):
        return wk.ops.attention(q, k, v, layout, bias=wk.ops.RelativeBias(table, gate))

    def mask(gate, positions):
        return gate * positions + padding[: len(gate)] if batch == "mixed" else gate * positions

    def eager(q, k, v, *bias):
        """What `WavLMAttention` has `multi_head_attention_forward` do, down to the mean of the weights."""
        scores = torch.baddbmm(mask(*bias).flatten(0, 1), q.flatten(0, 1) / 8, k.flatten(0, 1).mT)
        weights = scores.softmax(-1).unflatten(0, (-1, heads))
        weights.mean(1)
        return weights @ v

    def sdpa(q, k, v, *bias):
        return F.scaled_dot_product_attention(q, k, v, mask(*bias))

    def timed(attend, side):
        @torch.enable_grad()
        def run(operands):
            out = attend(*operands[side])
            return torch.autograd.grad(out, operands[side], out.detach()) if training else out

        return run

    def first_clip(to):
        return sdpa(*(x[:1].to(to) for x in inputs[0][1]))[0, :, : lengths[0]].transpose(0, 1)

    inputs = [operands(), operands()]
    found = ours(*inputs[0][0])[: lengths[0]]
    parity = compare(found, first_clip(found.dtype), first_clip(torch.float64), found.dtype)
    rivals = {"eager": timed(eager, 1), "sdpa": timed(sdpa, 1)}
    case = f"{work} {dtype} {batch}"
    race.run("attention.bias", case, timed(ours, 0), rivals, inputs, parity, calls=5, memory=rivals)


def race_function(race, key, case, ours, theirs, inputs):
    found = ours(inputs[0])
    parity = compare(found, theirs(inputs[0]), theirs([x.double() for x in inputs[0]]), inputs[0][0].dtype)
    race.run(
        key, case, ours, {"eager": theirs, "compile": torch.compile(theirs, dynamic=False)}, inputs, parity, calls=20
    )


@models
@pytest.mark.parametrize("block", ["qkv", "linear_gelu", "layer_norm"])
def test_rest_of_the_layer(race, block, name, dtype):
    config = Wav2Vec2Config(**workloads.MODELS[name])
    width, frames = config.hidden_size, sum(workloads.frames("equal"))
    outputs = config.intermediate_size if block == "linear_gelu" else width
    weights, biases = randn(3, outputs, width, dtype=dtype, scale=width**-0.5), randn(3, outputs, dtype=dtype)
    inputs = [(*randn(2, frames, width, dtype=dtype), *weights, *biases) for _ in range(3)]
    ours, theirs = {
        "qkv": (
            lambda a: wk.ops.qkv_linear(a[0], a[2:5], a[5:]),
            lambda a: [F.linear(a[0], a[2 + part], a[5 + part]) for part in range(3)],
        ),
        "linear_gelu": (
            lambda a: wk.ops.linear(a[0], a[2], a[5], gelu=True),
            lambda a: F.gelu(F.linear(a[0], a[2], a[5])),
        ),
        "layer_norm": (
            lambda a: wk.ops.layer_norm(a[0], wk.ops.Norm(a[5], a[6]), a[1]),
            lambda a: F.layer_norm(a[0] + a[1], (width,), a[5], a[6]),
        ),
    }[block]
    race_function(race, block, f"{name} {dtype}", ours, theirs, inputs)


@pytest.mark.parametrize("batch", ["equal", "mixed"])
def test_greedy(race, batch, dtype, tmp_path):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
    (tmp_path / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    tokenizer = Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"))
    decoder, lengths = wk.CTCDecoder.from_tokenizer(tokenizer), workloads.frames(batch)

    # 14 characters a second, as in read speech, each one or two frames long, and blanks in the padding.
    def logits():
        real = wk.Layout(lengths, "cpu").mask(max(lengths))
        shape = real.shape
        path = torch.randint(5, len(tokens), shape).where(torch.rand(shape) > 0.18, 4) * (torch.rand(shape) < 0.28)
        path = path.where(path > 0, path.roll(1, 1) * (torch.rand(shape) < 0.5)) * real
        return randn(*shape, len(tokens), dtype=dtype) + 15 * F.one_hot(path.cuda(), len(tokens))

    def ours(logits):
        return [transcript.text for transcript in decoder.greedy(logits, lengths)]

    def theirs(logits):
        return tokenizer.batch_decode(logits.argmax(-1))

    inputs = [logits(), logits()]
    wrong = sum(a.split() != b.split() for a, b in zip(ours(inputs[0]), theirs(inputs[0]), strict=True))
    race.run("greedy", f"{dtype} {batch}", ours, {"batch_decode": theirs}, inputs, wrong, calls=3)
