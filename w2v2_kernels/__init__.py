"""Packed, fused kernels for Wav2Vec2.

Names load on first use, so that `ops`, `nn` and the decoder work without transformers and the command line starts fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import nn, ops
    from .ctc import Character, CTCDecoder, LanguageModel, Transcript, Word
    from .integrations import apply, explain, register, revert
    from .ops import ctc_loss
    from .packing import Audio, Capacity, Layout
    from .transcribe import Transcriber

_HOMES = {
    "Audio": "packing",
    "CTCDecoder": "ctc",
    "Capacity": "packing",
    "Character": "ctc",
    "LanguageModel": "ctc",
    "Layout": "packing",
    "Transcriber": "transcribe",
    "Transcript": "ctc",
    "Word": "ctc",
    "apply": "integrations",
    "ctc_loss": "ops",
    "explain": "integrations",
    "register": "integrations",
    "revert": "integrations",
}
__all__ = [
    "Audio",
    "CTCDecoder",
    "Capacity",
    "Character",
    "LanguageModel",
    "Layout",
    "Transcriber",
    "Transcript",
    "Word",
    "apply",
    "ctc_loss",
    "explain",
    "nn",
    "ops",
    "register",
    "revert",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_HOMES.get(name, name)}", __name__)
    return getattr(module, name) if name in _HOMES else module
