"""Grouping timed words into subtitles that can be read: short lines, short stays, breaks where the speaker has them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..ctc import Character, Transcript, Word

LINE_COLUMNS = 42
LONGEST_SECONDS = 7.0
SHORTEST_SECONDS = 1.0
"""A shorter cue stays up for this long, unless the next one is due."""
PAUSE_SECONDS = 0.7
"""No cue spans a pause of this length."""

_PUNCTUATION_SECONDS = dict.fromkeys(".!?…。؟।\uff01\uff1f", 0.5) | dict.fromkeys(",;:—、،\uff0c\uff1b", 0.25)
"""As a place to break, a mark is worth a pause of this length."""
_CLOSERS = "\"')]»”\u2019」』"


class Cue(NamedTuple):
    """One or two lines, shown from `start` to `end` in milliseconds."""

    start: int
    end: int
    lines: list[str]


class _Piece(NamedTuple):
    """What is never broken: a word with the space before it, or one letter of a word that no cue could hold."""

    text: str
    start: float
    end: float


def cues(transcript: Transcript) -> list[Cue]:
    """In order. They never overlap, and each lasts at least a millisecond."""
    groups = [group for phrase in _phrases(_opened(list(_pieces(transcript)))) for group in _fitted(phrase)]
    due = [pieces[0].start for pieces, _ in groups[1:]] + [float("inf")]
    found, shown_until = [], 0
    for (pieces, lines), next_start in zip(groups, due, strict=False):
        start = pieces[0].start
        end = min(max(pieces[-1].end, start + SHORTEST_SECONDS), start + LONGEST_SECONDS, next_start)
        first = max(round(1000 * start), shown_until)
        shown_until = max(round(1000 * end), first + 1)
        found.append(Cue(first, shown_until, lines))
    return found


def _pieces(transcript: Transcript) -> Iterator[_Piece]:
    """In a script without spaces, one word may be a whole recording."""
    oversized = {index for index, word in enumerate(transcript.words) if _is_oversized(word)}
    characters = defaultdict(list)
    for character in transcript.characters if oversized else ():
        characters[character.word].append(character)
    for index, word in enumerate(transcript.words):
        if index in oversized:
            yield from _letters(word, characters[index])
        elif not (word.guessed and word.text == "*"):  # A wildcard stands for speech that the text leaves out.
            yield _Piece(f" {word.text}", word.start, word.end)


def _opened(pieces: list[_Piece]) -> list[_Piece]:
    """A lone mark that opens something joins the piece after it. A dash does so unless it is within a clause."""
    joined, opening, in_clause = [], "", False
    for at, piece in enumerate(pieces, 1):
        mark = piece.text.strip()
        kinds = {"Ps" if letter in "¿¡" else unicodedata.category(letter) for letter in mark}
        if at < len(pieces) and kinds <= ({"Ps", "Pi"} if in_clause else {"Ps", "Pi", "Pd"}):
            opening += piece.text
        else:
            joined.append(piece._replace(text=opening + piece.text))
            opening, in_clause = "", mark[-1:].isalnum()
    return joined


def _is_oversized(word: Word) -> bool:
    # A word that is only drawn out, as in a song, is better left whole.
    columns = _columns(word.text)
    return columns > LINE_COLUMNS or (columns > LINE_COLUMNS / 2 and word.end - word.start > LONGEST_SECONDS)


def _letters(word: Word, characters: Sequence[Character]) -> Iterator[_Piece]:
    """Each letter, with its marks, takes the time of the token that lies as far into the word."""
    size, seconds = len(word.text), word.end - word.start
    spans = [(character.start, character.end) for character in characters for _ in character.text]
    spans = spans or list(pairwise(word.start + seconds * place / size for place in range(size + 1)))
    places = [place for place, letter in enumerate(word.text) if not place or unicodedata.category(letter)[0] in "LNS"]
    for first, past in pairwise([*places, size]):
        yield _Piece(("" if first else " ") + word.text[first:past], *spans[first * len(spans) // size])


def _phrases(pieces: list[_Piece]) -> list[list[_Piece]]:
    pauses = [at for at in range(1, len(pieces)) if pieces[at].start - pieces[at - 1].end >= PAUSE_SECONDS]
    return [pieces[first:past] for first, past in pairwise([0, *pauses, len(pieces)]) if first < past]


def _fitted(pieces: list[_Piece]) -> Iterator[tuple[list[_Piece], list[str]]]:
    """Halve a phrase until its parts fit. Filling cues from the left would leave single words behind."""
    brief = pieces[-1].end - pieces[0].start <= LONGEST_SECONDS or len(pieces) == 1
    if brief and (lines := _lines(pieces)):
        yield pieces, lines
        return

    def merit(at: int) -> float:
        before = pieces[at - 1]
        mark = _PUNCTUATION_SECONDS.get(before.text.rstrip(_CLOSERS)[-1:], 0)
        return pieces[at].start - before.end + mark - 0.2 * abs(at / len(pieces) - 0.5)

    margin = max(1, len(pieces) // 5)
    at = max(range(margin, len(pieces) - margin + 1), key=merit)
    yield from _fitted(pieces[:at])
    yield from _fitted(pieces[at:])


def _lines(pieces: list[_Piece]) -> list[str] | None:
    """One line, or two of like length, or None if two are not enough."""
    if len(pieces) == 1 or _columns(_joined(pieces)) <= LINE_COLUMNS:
        return [_joined(pieces)]
    ends = list(accumulate(_columns(piece.text) for piece in pieces))
    at = min(range(1, len(pieces)), key=lambda at: abs(2 * ends[at - 1] - ends[-1]))
    lines = [_joined(pieces[:at]), _joined(pieces[at:])]
    return lines if max(map(_columns, lines)) <= LINE_COLUMNS else None


def _joined(pieces: list[_Piece]) -> str:
    return "".join(piece.text for piece in pieces).lstrip()


def _columns(text: str) -> int:
    """Chinese, Japanese and Korean letters are twice as wide as others, and accents have no width."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text if unicodedata.category(each) != "Mn")
