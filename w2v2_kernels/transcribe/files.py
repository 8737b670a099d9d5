"""Decoding and resampling, with PyAV."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from typing import Any, BinaryIO

import av
import numpy as np

from . import truncation
from .arrays import mono

# FFmpeg would otherwise follow the addresses in a file that turns out to be a playlist.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}
_PIECE = 2**15
"""Samples. A codec's frames are so short that handling each in Python would cost more than decoding it."""
_GLITCH_SECONDS = 0.1
"""Less than this of undecodable packets loses no word. Tags between the frames of a sound MP3 look like that."""


def decode(source: str | os.PathLike[str] | BinaryIO, rate: int) -> Iterator[np.ndarray]:
    """The first audio stream, in pieces: float32, at `rate`, the mean of its channels.

    Raises:
        ValueError: If the file is damaged or breaks off, after all that can be read of it.
    """
    faults: list[str] = []
    with ExitStack() as stack:
        # We open the file, because FFmpeg reads a name with a colon in it as a URL.
        file: Any = stack.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
        if hasattr(file, "peek") and not file.peek(1):
            raise ValueError("the file is empty")
        try:
            with av.open(file, "r", container_options=_NO_PROTOCOLS, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise ValueError("the file has no audio stream")
                yield from _converted(_frames(container, file, faults), rate)
        except av.FFmpegError as error:
            raise ValueError(f"cannot be decoded as audio ({error.strerror})") from error
    if faults:
        raise ValueError(faults[0])


def resample(pieces: Iterable[np.ndarray], given: int, rate: int) -> Iterator[np.ndarray]:
    """Mono float32 pieces at the `given` rate, at `rate`."""
    return _converted((_frame(piece, given) for piece in pieces if len(piece)), rate)


def _frames(container: Any, file: BinaryIO, faults: list[str]) -> Iterator[av.AudioFrame]:
    """With silence for the packets that cannot be decoded, so that later words keep their times."""
    stream = container.streams.audio[0]
    index, seconds, lost, rate = stream.index, 0.0, 0.0, 0
    last: dict[int, av.Packet] = {}
    try:
        # The other streams tell how far the file goes, since its sound may end before its picture does.
        for packet in container.demux():
            if packet.size:
                last[packet.stream_index] = packet
            if packet.stream.index != index:
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if not rate:
                    faults.append("cannot be decoded as audio")
                lost += float((packet.duration or 0) * stream.time_base)
                continue
            for frame in frames:
                if not rate:
                    faults.clear()
                if lost > _GLITCH_SECONDS:
                    faults.append(f"the file is damaged at {seconds:.1f} s")
                rate = frame.sample_rate
                if silent := round(lost * rate):
                    yield _frame(np.zeros(silent, np.float32), rate)
                seconds, lost = seconds + lost + frame.samples / rate, 0.0
                yield frame
        tagged = container.format.name == "mp3" and lost <= _GLITCH_SECONDS
        whole = (tagged or not lost) and not truncation.is_cut_short(container, file, last.values())
    except av.FFmpegError:
        whole = False
    if not whole:
        faults.append(f"the file breaks off after {seconds:.1f} s")


def _frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
    frame.sample_rate = rate
    return frame


def _converted(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    # A resampler serves one format, and broadcasts and joined files change theirs on the way.
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=_PIECE)
        for frame in chain(alike, [None]):
            for piece in resampler.resample(frame):
                yield mono(piece.to_ndarray().reshape(piece.samples, -1))
