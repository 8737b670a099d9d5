"""Running a test on a chosen back end, with proof of which one ran."""

import pytest
import torch
from triton.runtime import interpreter

from w2v2_kernels.ops import backend
from w2v2_kernels.ops.launch import Kernel

NAMES = ("plain", "cuda") if torch.cuda.is_available() else ("plain", "interpreter", "interpreter-reversed")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=lambda d: str(d)[6:])


class Route:
    """Records launches, and poisons every buffer that is allocated uninitialised."""

    def __init__(self, name, monkeypatch):
        self.name, self._patch = name, monkeypatch
        self.device = torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
        self.triton = name != "plain"
        self.interpreted = name.startswith("interpreter")
        self.launches = []

        launch = Kernel.__call__

        def record(kernel, gpu, grid, **arguments):
            if all(grid):
                self.launches.append((kernel.name, arguments))
            launch(kernel, gpu, grid, **arguments)

        monkeypatch.setattr(Kernel, "__call__", record)
        if self.triton:
            monkeypatch.setattr(torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty))
            monkeypatch.setattr(torch, "empty_like", _poisoned(torch.empty_like))
        if self.interpreted:
            self._interpret(reverse=name.endswith("reversed"))

    def pretend(self, capability, multiprocessors):
        """Choose launch settings as on another GPU."""
        if self.name == "cuda" and capability > 10 * torch.cuda.get_device_capability()[0]:
            pytest.skip("the settings are for a newer GPU than this one")
        self._patch.setattr(backend, "probe", lambda device: backend.Gpu(0, capability, multiprocessors))

    def randn(self, *shape, dtype=torch.float32, scale=1.0):
        self.require(dtype)
        return (scale * torch.randn(shape)).to(self.device, dtype)

    def require(self, dtype):
        if self.interpreted and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bfloat16 arithmetic")

    def assert_ran(self, *kernels):
        """On Triton these kernels ran, and on the plain route none did."""
        ran = {name for name, _ in self.launches}
        assert ran >= set(kernels) if self.triton else not ran

    def _interpret(self, reverse):
        self.pretend(capability=90, multiprocessors=6)
        self._patch.setattr(torch.cuda, "current_device", lambda: 0)

        # Triton 3.6 takes `int` of a one-element array for a loop bound, which NumPy 2.4 refuses.
        patch_tensor = interpreter._patch_lang_tensor

        def patch_index(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

        self._patch.setattr(interpreter, "_patch_lang_tensor", patch_index)

        # The interpreter patches the language anew on each call of a device function, which is a third of its time.
        patch_language, execute, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

        def patch_once(function):
            if function.__module__ not in patched:
                patched[function.__module__] = patch_language(function)
            return patched[function.__module__]

        self._patch.setattr(interpreter, "_patch_lang", patch_once)
        self._patch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: patched.clear() or execute(*a, **k))
        if reverse:
            # A store that overruns its tile is overwritten by the next program in one order, but not in the other.
            builder = interpreter.InterpreterBuilder
            set_index = builder.set_grid_idx

            def set_reversed(self, *index):
                set_index(self, *(size - 1 - at for size, at in zip(self.grid_dim, index, strict=True)))

            self._patch.setattr(builder, "set_grid_idx", set_reversed)


def _poisoned(allocate):
    def poison(*args, **kwargs):
        out = allocate(*args, **kwargs)
        return out.fill_(torch.nan if out.is_floating_point() else True if out.dtype == torch.bool else 0x7F)

    return poison
