"""What was asked for: by `apply` for one model, or by `register` for the process."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import nn

GroupNorm = Literal["clip", "padded"]
_ATTRIBUTE = "_w2v2_kernels"


@dataclass(frozen=True)
class Options:
    whole: bool = True
    group_norm: GroupNorm = "clip"

    registered: ClassVar["Options"]

    def __post_init__(self) -> None:
        if self.group_norm not in ("clip", "padded"):
            raise ValueError(f"group_norm must be 'clip' or 'padded', not {self.group_norm!r}")

    def set_on(self, module: nn.Module) -> None:
        module.__dict__[_ATTRIBUTE] = self

    @classmethod
    def of(cls, module: nn.Module) -> "Options":
        """A model's own options outrank the registered ones, so `revert` holds when transformers swaps it again."""
        return module.__dict__.get(_ATTRIBUTE) or cls.registered


Options.registered = Options()
