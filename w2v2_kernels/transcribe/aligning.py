"""Pairing recordings with the texts to align to them."""

from collections.abc import Iterable, Iterator, Sized

from ..ctc import Transcript
from ..ctc.aligning import check_count, unaligned
from .sources import AudioError, Source


def one_for_each(audio: Iterable[Source], texts: list[str]) -> Iterable[Source]:
    """Where the recordings can be counted, a mismatch shows before any work is done."""

    def counted() -> Iterator[Source]:
        count = 0
        for count, source in enumerate(audio, 1):
            if count > len(texts):
                check_count(texts, "more")
            yield source
        check_count(texts, count)

    if not isinstance(audio, Sized):
        return counted()
    check_count(texts, len(audio))
    return audio


def transcript(result: Transcript | AudioError, text: str) -> Transcript:
    """A text squeezed into a part of its audio would get wrong times, so a damaged recording gets none."""
    return result if isinstance(result, Transcript) else unaligned(text, str(result))
