"""A transcript as the text of a file: JSON Lines, a table of words, SRT or WebVTT."""

import html
import json
import os
import re
from typing import Any

from ..ctc import Character, Transcript, Word
from .cues import Cue, cues

_SRT_MARKUP = re.compile(r"<(?=[^>]*>)|&(?=#?\w+;)|-(?=->)|\{(?=\\|\w:)|\\(?=[Nnh])")
"""The first character of what players take for a tag, an entity, a time line or an ASS code."""
_WORD_JOINER = "\u2060"


def json_line(
    transcript: Transcript, file: str | os.PathLike[str], *, characters: bool = False, error: str | None = None
) -> str:
    """One object, with the name of the audio file, the text and the words. `error` replaces the transcript's own."""
    record = {
        # In an ASCII locale, Python holds even a name in valid UTF-8 as escaped bytes.
        "file": os.fspath(file).encode(errors="surrogateescape").decode(errors="surrogateescape"),
        "text": transcript.text,
        "confidence": round(transcript.confidence, 4),
        "words": [_fields(word) for word in transcript.words],
    }
    if characters:
        record["characters"] = [_fields(character) for character in transcript.characters]
    if error := error or transcript.error:
        record["error"] = error
    # The bytes of a name that are not UTF-8 become JSON escapes, which `os.fsencode` turns back into those bytes.
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def word_table(transcript: Transcript) -> str:
    """A line for each word: its start, end and text, then "guessed" if its times are, with tabs between."""
    return "".join(
        f"{word.start:.3f}\t{word.end:.3f}\t{word.text}" + ("\tguessed\n" if word.guessed else "\n")
        for word in transcript.words
    )


def srt(transcript: Transcript) -> str:
    """SubRip subtitles. The format has no escapes, so an invisible character breaks up what looks like markup."""
    return "".join(
        f"{number}\n{_times(cue, ',')}\n" + _SRT_MARKUP.sub(rf"\g<0>{_WORD_JOINER}", "\n".join(cue.lines)) + "\n\n"
        for number, cue in enumerate(cues(transcript), 1)
    )


def vtt(transcript: Transcript) -> str:
    """WebVTT subtitles."""
    return "WEBVTT\n\n" + "".join(
        f"{_times(cue, '.')}\n" + html.escape("\n".join(cue.lines), quote=False) + "\n\n" for cue in cues(transcript)
    )


def _fields(item: Word | Character) -> dict[str, Any]:
    rounded = {"start": round(item.start, 3), "end": round(item.end, 3), "confidence": round(item.confidence, 4)}
    return item._asdict() | rounded


def _times(cue: Cue, point: str) -> str:
    return " --> ".join(
        f"{time // 3_600_000:02}:{time // 60_000 % 60:02}:{time // 1000 % 60:02}{point}{time % 1000:03}"
        for time in (cue.start, cue.end)
    )
