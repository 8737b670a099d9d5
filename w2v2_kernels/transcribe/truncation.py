"""Whether a file was cut short. FFmpeg takes the early end of most formats for the real one."""

import os
from collections.abc import Iterable
from typing import Any, BinaryIO

_SLACK_SECONDS = 0.5
"""Stated durations are rounded, and may count an encoder's padding."""
_STATE_DURATION = {"aiff", "flac", "matroska", "mov", "mp3"}
"""For other formats FFmpeg works the duration out from what is there, or guesses it."""
_UNKNOWN_WAV_SIZE = 0x7FFF0000
"""Programs that write to a pipe put this or more in the header."""
_WAV_SLACK_BYTES = 1024
"""Some writers count the header twice."""
_LONGEST_OGG_PAGE = 65_307


def is_cut_short(kind: str, container: Any, file: BinaryIO, last_packets: Iterable[Any]) -> bool:
    """For a `container` that has been read to its end, given the packet that is played last in each stream."""
    if kind in _STATE_DURATION:
        ends = ((one.pts + (one.duration or 0)) * one.time_base for one in last_packets if one.pts is not None)
        stated = (container.duration or 0) / 1e6
        if max(ends, default=0) > stated - _SLACK_SECONDS:
            return False
        # An MP3 may state nothing. The duration is then a guess from the size, and so never needs more bytes.
        bit_rate = container.streams.audio[0].cctx.bit_rate or 0
        return kind != "mp3" or stated * bit_rate / 8 > 1.001 * container.size > 0
    if kind not in ("wav", "ogg") or not file.seekable():
        return False
    size = file.seek(0, os.SEEK_END)
    if kind == "wav":
        file.seek(4)
        # What is missing may be only tags, so the samples too must have run out.
        promised = int.from_bytes(file.read(4), "little")
        return size + _WAV_SLACK_BYTES < promised < _UNKNOWN_WAV_SIZE and any(
            packet.is_corrupt for packet in last_packets
        )
    file.seek(max(0, size - _LONGEST_OGG_PAGE))
    _, found, page = file.read().rpartition(b"OggS\0")
    # The rest of a page's header ends with the number of its segments, and their lengths follow.
    return bool(found) and (len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]))
