"""Everything that knows transformers or torchaudio."""

from .registry import register
from .report import explain
from .swap import apply, revert

__all__ = ["apply", "explain", "register", "revert"]
