"""Every launch configuration of greedy decoding, for `compiling` to compile."""

import torch

import w2v2_kernels as wk
from w2v2_kernels.ops import backend

# One size for each tile shape, aligned and not, and one that takes many blocks.
VOCABULARIES = (3, 32, 45, 128, 154, 500, 10_000)


def launch_greedy_kernels(dtype):
    from w2v2_kernels.ops.greedy import kernels

    gpu = backend.probe(torch.device("meta"))
    lengths = torch.empty(4, dtype=torch.int64, device="meta")
    offsets = wk.Layout([499] * 4, "meta").offsets
    for tokens in VOCABULARIES:
        logits = torch.empty(4, 499, tokens, dtype=dtype, device="meta")
        kernels.launch(gpu, logits, 0, most=4 * 499)
        kernels.launch(gpu, logits, 0, most=4 * 499, lengths=lengths)
        kernels.launch(gpu, logits.view(1, -1, tokens), 0, most=4 * 499, offsets=offsets)
