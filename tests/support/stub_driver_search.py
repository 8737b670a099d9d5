"""Searches through `cuda.Kernels` and cuda.bindings, in a process whose driver is tests/native/stub_driver.cpp.

python -m tests.support.stub_driver_search FOLDER STREAM CASE...
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from w2v2_kernels.ctc import cuda

from .beam_cases import CASES

folder, stream, *names = sys.argv[1:]
kernels = cuda.Kernels(1)
cuda.locate = lambda logits: (torch.device("cpu"), kernels, int(stream))
with ThreadPoolExecutor(1) as fresh_thread:  # It has no context.
    for case in map(CASES.get, names):
        decoder = case.decoder(Path(folder))
        assert fresh_thread.submit(case.search, decoder, "cuda").result() == case.search(decoder, "cpu")
