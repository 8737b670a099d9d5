"""For each family of kernels: the calls to time, and the launch settings to try."""

from collections.abc import Callable
from functools import partial
from itertools import product as every
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F

from w2v2_kernels import Audio, Layout, ops
from w2v2_kernels.ops import backend
from w2v2_kernels.ops.attention import backward_kernels as attention_backward_kernels
from w2v2_kernels.ops.attention import kernels as attention_kernels
from w2v2_kernels.ops.first_conv import kernels as first_conv_kernels
from w2v2_kernels.ops.layer_norm import gradients as norm_gradients
from w2v2_kernels.ops.layer_norm import kernels as norm_kernels
from w2v2_kernels.ops.linear import kernels as product_kernels
from w2v2_kernels.ops.positional_conv import gradients as positional_gradients
from w2v2_kernels.ops.positional_conv import kernels as positional_kernels
from w2v2_kernels.ops.strided_conv import plain as strided_plain

CUBLAS, CUDNN = "cuBLAS, then any GELU as a pass", "cuDNN, then any GELU as a pass"


class Size(NamedTuple):
    """A model's. `batches` has the clips' frames for "equal", "mixed", "single" and "grouped"."""

    name: str
    width: int
    heads: int
    channels: int
    taps: int
    groups: int
    layer_norm: bool
    batches: dict[str, list[int]]


class Case(NamedTuple):
    """`variants` are by name, and the one in use comes first. Each gives a tensor, or several."""

    name: str
    variants: dict[str, Callable[[], Any]]


class Setting(NamedTuple):
    """Where and in what the kernels run."""

    gpu: backend.Gpu
    device: torch.device
    dtype: torch.dtype

    def randn(self, *shape, scale=1.0, grad=False):
        return torch.randn(shape, device=self.device).mul_(scale).to(self.dtype).requires_grad_(grad)

    def norm(self, channels, grad=False):
        return ops.Norm(self.randn(channels, grad=grad), self.randn(channels, grad=grad))

    def dropout(self):
        return ops.Draws(self.device)(0.1)


def variants(run, module, present, changes, *, name="tiles", wrap=lambda settings: lambda *_: settings):
    """`run` under the `present` settings, and under each of the `changes` to them."""
    fields = present if isinstance(present, dict) else present._asdict()

    def under(settings):
        with patch.object(module, name, wrap(type(present)(**settings))):
            return run()

    tried = [fields | change for change in ({}, *changes)]
    return {" ".join(f"{key}={value}" for key, value in one.items()): partial(under, one) for one in tried}


def grid(keep=lambda **_: True, **values):
    points = (dict(zip(values, point, strict=True)) for point in every(*values.values()))
    return [point for point in points if keep(**point)]


def gradient_of(outs, inputs):
    """The backward pass alone, as often as it is called."""
    return partial(torch.autograd.grad, outs, inputs, [torch.randn_like(out) for out in outs], retain_graph=True)


def _products(on, run, precision, small=False):
    """Variants of the settings for products that fill the GPU, or of those for `small` ones."""
    both = product_kernels.tiles(on.gpu, precision)
    present = both[not small]
    if small:
        changes = grid(BLOCK_M=(32, 64), BLOCK_N=(32, 64, 128), BLOCK_K=(64, 128), num_stages=(4,))
    else:
        changes = []
        for (m, n, warps), stages in every(((128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)), (3, 4)):
            tile = {"BLOCK_M": m, "BLOCK_N": n, "num_warps": warps, "num_stages": stages}
            changes.append(tile | {"TMA": False, "SPLIT": 1, "RESIDENT": 0})
            if present.TMA:
                changes += [tile | {"RESIDENT": resident} for resident in ((1, 2) if m == n else (1,))]

    def as_tiles(settings):
        return lambda *_: (settings if small else both[0], settings)

    return variants(run, product_kernels, present, changes, wrap=as_tiles)


def product(on, size):
    def linear(name, batch, inputs, outputs, parts=1, gelu=False):
        x, precision = on.randn(sum(size.batches[batch]), inputs), backend.dot_precision(on.dtype, conv=False)
        weights, biases = on.randn(parts, outputs, inputs, scale=inputs**-0.5), on.randn(parts, outputs)
        run = partial(product_kernels.product, on.gpu, x, [*weights], [*biases], gelu=gelu, precision=precision)

        def cublas():
            out = ops.activate(F.linear(x, weights.flatten(0, 1), biases.flatten()), gelu=gelu)
            return out.unflatten(1, (parts, -1)).transpose(0, 1)

        ours = _products(on, run, precision, small=batch == "single")
        in_use = parts > 1 or gelu or backend.beats_cublas(on.dtype)
        return Case(f"{name}, {batch}", ours | {CUBLAS: cublas} if in_use else {CUBLAS: cublas} | ours)

    for batch in ("equal", "single"):
        yield linear("qkv", batch, size.width, size.width, parts=3)
        yield linear("feed-forward in", batch, size.width, 4 * size.width, gelu=True)
        yield linear("feed-forward out", batch, 4 * size.width, size.width)
    yield linear("attention out", "equal", size.width, size.width)

    x, gelu = on.randn(32 * sum(size.batches["equal"]) + 2, size.channels), not size.layer_norm
    weight = on.randn(size.channels, 3, size.channels, scale=size.channels**-0.5)
    operands = x, weight, on.randn(size.channels) if size.layer_norm else None, 2
    ours = _products(on, partial(ops.strided_conv, *operands, gelu=gelu), backend.dot_precision(on.dtype, conv=True))
    cudnn = {CUDNN: lambda: ops.activate(strided_plain.strided_conv(*operands, False), gelu=gelu)}
    yield Case("second conv", ours | cudnn)


def _attention(on, size, batch, biased, grad):
    layout = Layout(size.batches[batch], on.device)
    operands = on.randn(layout.frames, 3, size.heads, size.width // size.heads, grad=grad).unbind(1)
    shapes = [(size.heads, 1601), (layout.frames, size.heads)] * biased
    bias = [torch.randn(shape, device=on.device, requires_grad=grad) for shape in shapes]
    options = {"bias": ops.RelativeBias(*bias) if biased else None, "dropout": on.dropout() if grad else None}
    return batch + ", bias" * biased, partial(ops.attention, *operands, layout, **options), [*operands, *bias]


def _attention_grid(**values):
    """The first of `values` is a tile's rows, of which a warp needs 16."""
    rows = next(iter(values))
    return grid(lambda **point: point[rows] >= 16 * point["num_warps"], **values, num_warps=(4, 8), num_stages=(2, 3))


def attention(on, size):
    present = attention_kernels.tiles(on.gpu, on.dtype, size.width // size.heads)
    changes = _attention_grid(BLOCK_M=(64, 128), BLOCK_N=(32, 64, 128))
    for batch, biased in every(("equal", "mixed"), (False, True)):
        name, run, _ = _attention(on, size, batch, biased, grad=False)
        yield Case(name, variants(run, attention_kernels, present, changes))


def attention_backward(on, size):
    present = attention_backward_kernels.tiles(on.gpu, on.dtype, size.width // size.heads)
    changes = _attention_grid(HELD=(64, 128), STEP=(16, 32, 64))
    for biased in (False, True):
        name, run, inputs = _attention(on, size, "grouped", biased, grad=True)
        yield Case(name, variants(gradient_of([run()], inputs), attention_backward_kernels, present, changes))


def _positional_conv(on, size, batch, grad):
    layout, group = Layout(size.batches[batch], on.device), size.width // size.groups
    weight = on.randn(size.width, group, size.taps, grad=grad)
    operands = on.randn(layout.frames, size.width), layout, weight, on.randn(size.width)
    return partial(ops.positional_conv, *operands, magnitude=on.randn(size.taps)), weight, group


def positional_conv(on, size):
    """A `FOLD` of 1 is the group as it is, and the others widen it."""

    def fits(FOLD, BLOCK_OUT, BLOCK_M, **_):
        return 64 <= FOLD * BLOCK_OUT <= 2**15 // BLOCK_M

    run, _, group = _positional_conv(on, size, "equal", grad=False)
    changes = grid(fits, FOLD=(1, 2, 4, 8, 16), BLOCK_OUT=(16, 32, 64), BLOCK_M=(128, 256), num_stages=(3, 4))
    yield Case("equal", variants(run, positional_kernels, positional_kernels.tiles(on.gpu, on.dtype, group), changes))


def correlate(on, size):
    run, weight, group = _positional_conv(on, size, "grouped", grad=True)
    changes = grid(
        lambda BLOCK_M, BLOCK_N, num_warps, **_: 2048 <= BLOCK_M * BLOCK_N // num_warps <= 4096,
        BLOCK_M=(128, 256), BLOCK_N=(64, 128, 256), BLOCK_K=(32, 64), num_warps=(4, 8), num_stages=(3, 4),
    )  # fmt: skip
    present = positional_gradients.tiles(on.gpu, on.dtype, group)
    yield Case("grouped", variants(gradient_of([run()], [weight]), positional_gradients, present, changes))


def first_conv(on, size):
    frames = size.batches["equal"]
    layout, lengths = Layout(frames, on.device), [320 * length + 80 for length in frames]
    audio = Audio.from_packed(on.randn(sum(lengths)), lengths)
    weight, norm = on.randn(size.channels, 1, 10), on.norm(size.channels)
    bias = on.randn(size.channels) if size.layer_norm else None
    norm = norm if size.layer_norm else ops.fold_group_norm(audio, weight, 5, norm)
    run = partial(ops.first_conv, audio, layout, ops.Slab(0, 32 * layout.frames, 64, 1), weight, bias, 5, norm)
    changes = grid(BLOCK_M=(32, 64), BLOCK_N=(32, 64, 128), num_warps=(2, 4, 8))
    tried = variants(run, first_conv_kernels, first_conv_kernels.TILES, changes, name="TILES", wrap=dict)
    yield Case("equal", tried)


def layer_norm(on, size):
    def summed(batch, grad):
        x, residual = (on.randn(sum(size.batches[batch]), size.width, grad=grad) for _ in range(2))
        norm = on.norm(size.width, grad)
        run = partial(ops.add_layer_norm, x, norm, residual, dropout=on.dropout() if grad else None)
        return run, [x, residual, *norm[:2]]

    changes = grid(lambda BLOCK_M, num_warps: 2 * num_warps >= BLOCK_M, BLOCK_M=(1, 2, 4, 8), num_warps=(1, 2, 4, 8))
    yield Case("equal", variants(summed("equal", False)[0], norm_kernels, norm_kernels.tiles(size.width), changes))
    run, inputs = summed("grouped", True)
    present = norm_gradients.tiles(size.width)
    yield Case("grouped, backward", variants(gradient_of(run(), inputs), norm_gradients, present, changes))


FAMILIES = {
    family.__name__: family
    for family in (product, attention, attention_backward, positional_conv, correlate, first_conv, layer_norm)
}
