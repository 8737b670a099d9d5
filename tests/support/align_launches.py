"""Every launch configuration of forced alignment, for `compiling` to compile."""

import numpy as np
import torch

from w2v2_kernels.ops import backend
from w2v2_kernels.ops.align import Clips


def launch_align_kernels(dtype):
    from w2v2_kernels.ops.align import kernels

    gpu = backend.probe(torch.device("meta"))
    clips = Clips(*np.array([[0, 499], [499, 400], [0, 100], [100, 50]]))
    for tokens in (32, 45, 5000):
        logits = torch.empty(998, tokens, dtype=dtype, device="meta")
        kernels.launch(gpu, logits, clips, np.ones(150, np.int32), 0)
