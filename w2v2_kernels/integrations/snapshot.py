"""Telling cheaply whether modules are still as they were when a graph of them was captured."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


class Snapshot:
    """Values are no part of it: a graph reads the weights where they are, so it sees every edit made in place."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.modules = [module for root in roots for module in root.modules()]
        tables: list[dict[str, Any]] = [table for one in self.modules for table in (one._parameters, one._buffers)]
        self._places = [(table, name) for table in tables for name, tensor in table.items() if tensor is not None]
        self.tensors: list[Tensor] = [table[name] for table, name in self._places]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._forms = self._current_forms()
        self._attributes = [
            {name: value.copy() if isinstance(value, dict) else value for name, value in vars(module).items()}
            for module in self.modules
        ]

    def is_in_place(self) -> bool:
        """Whether the graph's addresses are still those of the tensors, so that it is safe to launch."""
        return list(map(Tensor.data_ptr, self.tensors)) == self._addresses

    def is_unchanged(self) -> bool:
        """Whether no tensor, child, hook, mode or other attribute is another. The GPU can work while this is asked."""
        if _global_forward_hooks or _global_forward_pre_hooks or self._current_forms() != self._forms:
            return False
        try:
            return list(map(vars, self.modules)) == self._attributes
        except (RuntimeError, ValueError):
            return False  # An attribute is another array, and those have no truth value.

    def _current_forms(self) -> list[tuple]:
        held = (table.get(name) for table, name in self._places)
        return [(id(now), was.dtype, was.shape, was.stride()) for now, was in zip(held, self.tensors, strict=True)]
