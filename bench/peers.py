"""The other ways to run a stock model."""

import copy

import torch

from w2v2_kernels.parity import compare, twin


def eager(stock):
    model = twin(stock)
    model.set_attn_implementation("eager")
    return model


def compiled(stock):
    """`torch.compile` block by block, for static shapes. The layers share one compile, so it takes seconds."""
    model = twin(stock)
    base = model.base_model
    for block in (base.feature_extractor, base.feature_projection, base.encoder.pos_conv_embed, *base.encoder.layers):
        block.compile(dynamic=False)
    return model


def graphed(model, example):
    """`model` as one CUDA graph. Stock waits for the GPU when it has a mask, so this takes none."""
    static = example.clone()
    model(static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = model(static)

    def replay(rows, mask):
        static.copy_(rows)
        graph.replay()
        return output, model  # The graph holds addresses only.

    return replay


def in_sorted_batches(model, lengths, size):
    """Stock's remedy for padding: batches of like length."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    batches = [(torch.tensor(clips, device=model.device), lengths[clips[-1]]) for clips in batches]
    return lambda rows, mask: [model(rows[clips, :width], mask[clips, :width]) for clips, width in batches]


def parity(found, stock, run):
    """`found` against `run(module, dtype)` for `stock` as it is, and in float64."""
    dtype = next(stock.parameters()).dtype
    return compare(found, run(stock, dtype), run(copy.deepcopy(stock).double(), torch.float64), dtype)
