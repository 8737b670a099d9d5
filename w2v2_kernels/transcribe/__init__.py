"""From audio files and arrays to transcripts."""

from .sources import AudioError
from .transcriber import Transcriber

__all__ = ["AudioError", "Transcriber"]
