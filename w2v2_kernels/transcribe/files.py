"""Decoding and resampling, with PyAV."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, BinaryIO

import av
import numpy as np

from . import truncation
from .arrays import mono

_PIECE = 2**15
"""Samples. A codec's frames are so short that handling each in Python would cost more than decoding it."""
_GLITCH_SECONDS = 0.1
"""Less than this of undecodable packets loses no word. Tags between the frames of a sound MP3 look like that."""
_COUNT_SAMPLES = ("flac", "ogg")
"""FFmpeg skips what is damaged in these, and their timestamps tell how much. In others a gap may be meant."""
_LONGEST_GAP_SECONDS = 60
"""The timestamp itself may be what is damaged."""


def _open(file: BinaryIO) -> Any:
    # With protocols, FFmpeg would follow the addresses in a file that turns out to be a playlist.
    return av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")


def duration(path: str) -> float | None:
    """The seconds that the file's header gives. What is wrong with the file is reported when it is decoded."""
    if not os.path.isfile(path):  # A pipe can be read only once.
        return None
    try:
        with open(path, "rb") as file, _open(file) as container:
            return container.duration / av.time_base if container.duration else None
    except (OSError, ValueError, av.FFmpegError):
        return None


def decode(file: BinaryIO, rate: int) -> Iterator[np.ndarray]:
    """The first audio stream, in pieces: float32, at `rate`, the mean of its channels.

    Raises:
        ValueError: If the file is damaged or breaks off, after all that can be read of it.
    """
    faults: list[str] = []
    if hasattr(file, "peek") and not file.peek(1):
        raise ValueError("the file is empty")
    try:
        with _open(file) as container:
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
    """With silence for the packets that are missing or cannot be decoded, so that later words keep their times."""
    stream = container.streams.audio[0]
    index, tick, counted = stream.index, float(stream.time_base), container.format.name in _COUNT_SAMPLES
    seconds, lost = 0.0, 0.0
    offset = math.inf  # Of the file's timestamps from our count of its samples.
    last: dict[int, av.Packet] = {}
    try:
        # The other streams tell how far the file goes, since its sound may end before its picture does.
        for packet in container.demux():
            if packet.size:
                last[packet.stream_index] = packet
            if packet.stream.index != index:
                continue
            if counted and packet.pts is not None:
                earlier, offset = offset, packet.pts * tick - seconds - lost
                if offset - earlier > _GLITCH_SECONDS:
                    lost, offset = lost + offset - earlier, earlier
            try:
                frames = packet.decode()
            except av.FFmpegError:
                lost += (packet.duration or 1) * tick
                continue
            for frame in frames:
                rate = frame.sample_rate
                if lost > _GLITCH_SECONDS:
                    faults.append(f"the file is damaged at {seconds:.1f} s")
                if silent := round(min(lost, _LONGEST_GAP_SECONDS) * rate):
                    yield _frame(np.zeros(silent, np.float32), rate)
                seconds, lost = seconds + lost + frame.samples / rate, 0.0
                yield frame
        tagged = container.format.name == "mp3" and seconds and lost <= _GLITCH_SECONDS
        whole = (tagged or not lost) and not truncation.is_cut_short(container, file, last.values())
    except av.FFmpegError:
        whole = False
    if not whole:
        faults.append(f"the file breaks off after {seconds:.1f} s" if seconds else "none of its audio can be decoded")


def _frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
    frame.sample_rate = rate
    return frame


def _converted(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    # A resampler serves one format, and broadcasts and joined files change theirs on the way.
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(_gathered(alike), [None]):
            for piece in resampler.resample(frame):
                yield mono(piece.to_ndarray().reshape(piece.samples, -1))


def _gathered(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame | None]:
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # The queue refuses timestamps that do not follow on.
        queue.write(frame)
        if queue.samples >= _PIECE:
            yield queue.read()
    if queue.samples:
        yield queue.read()
