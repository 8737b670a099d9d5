"""Everything that knows transformers."""

from .explain import explain
from .registry import register
from .swap import apply, revert

__all__ = ["apply", "explain", "register", "revert"]
