"""A stand-in for CUDA graphs on a machine with no GPU.

Like a graph, it keeps the launches and PyTorch's operations of one run, with their arguments and the very memory that
they used, and a replay runs nothing else. It cannot show faults with streams, or calls that CUDA refuses to capture.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from w2v2_kernels.ops.launch import Kernel


def _pinned(arguments):
    """Later changes to a Parameter's `data` must not reach the recording."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for the GPU"
        results = func(*args, **kwargs or {})
        (args, kwargs), targets = _pinned((args, kwargs or {})), tree_leaves(results)

        def step():
            for target, value in zip(targets, tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)

        self.steps.append(step)
        return results


class Recorder:
    def __init__(self, device):
        pass

    def take_turn(self):
        pass

    def close(self):
        pass

    def record(self, run):
        run()
        tape, launch = _Tape(), Kernel.__call__

        def record_launch(kernel, gpu, grid, **arguments):
            with _disable_current_modes():
                arguments = _pinned(arguments)
            tape.steps.append(lambda: launch(kernel, gpu, grid, **arguments))

        Kernel.__call__ = record_launch
        try:
            with tape:
                run()
        finally:
            Kernel.__call__ = launch
        return lambda: [step() for step in tape.steps]
