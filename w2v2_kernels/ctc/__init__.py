"""From CTC logits to text. Nothing here imports transformers."""

from .decoder import CTCDecoder
from .transcript import Transcript, Word

__all__ = ["CTCDecoder", "Transcript", "Word"]
