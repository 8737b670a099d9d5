"""From CTC logits to text. Only loading a tokenizer by name imports transformers."""

from .decoder import CTCDecoder
from .language_model import LanguageModel
from .stream import Stream
from .transcript import Character, Transcript, Word

__all__ = ["CTCDecoder", "Character", "LanguageModel", "Stream", "Transcript", "Word"]
