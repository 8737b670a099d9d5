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
"""Less than this of undecodable packets loses no word."""
_COUNT_SAMPLES = ("flac", "ogg")
"""FFmpeg skips what is damaged in these, and their timestamps tell how much. In others a gap may be meant."""
_LONGEST_GAP_SECONDS = 60
"""The timestamp itself may be what is damaged."""
_HAVE_TIMELINE = ("matroska", "mov", "mpegts")
"""In these the sound may start after the picture, or pause, and subtitles must still fit the picture."""
_MOST_PAUSED_SECONDS = 4 * 3600
"""In one file. Timestamps that ask for more are taken to be wrong."""
_MAY_HOLD_TAGS = ("ac3", "eac3", "mp3")
"""FFmpeg hands the tags in these to the decoder, even a whole cover, so what cannot be decoded is no sign of damage."""


def _open(file: BinaryIO) -> Any:
    # With protocols, FFmpeg would follow the addresses in a file that turns out to be a playlist.
    return av.open(file, "r", container_options={"protocol_whitelist": "none"})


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
    """With silence for pauses, and for packets that are missing or undecodable, so that words keep their times."""
    stream, kind = container.streams.audio[0], container.format.name.split(",")[0]
    index, tick = stream.index, float(stream.time_base)
    origin = (container.start_time or 0) / av.time_base
    length = container.duration / av.time_base if container.duration else math.inf
    seconds, lost, paused = 0.0, 0.0, 0.0
    offset = math.inf  # Of the file's timestamps from our count of its samples.
    furthest: dict[int, av.Packet] = {}  # With B-frames, a stream's last packet is not the last to be shown.
    try:
        # The other streams tell how far the file goes, since its sound may end before its picture does.
        for packet in container.demux():
            if packet.size and (packet.pts or 0) >= (furthest.get(packet.stream_index, packet).pts or 0):
                furthest[packet.stream_index] = packet
            if packet.stream.index != index:
                continue
            if kind in _COUNT_SAMPLES and packet.pts is not None:
                earlier, offset = offset, packet.pts * tick - seconds - lost
                if offset - earlier > _GLITCH_SECONDS:
                    lost, offset = lost + offset - earlier, earlier
            try:
                frames = packet.decode()
            except av.FFmpegError:
                lost += (packet.duration or 1) * tick
                continue
            for frame in frames:
                if lost > _GLITCH_SECONDS and kind not in _MAY_HOLD_TAGS:
                    faults.append(f"the file is damaged at {seconds:.1f} s")
                silent = min(lost, _LONGEST_GAP_SECONDS)
                if kind in _HAVE_TIMELINE and frame.pts is not None:
                    due = frame.pts * tick - origin
                    pause = due - seconds - silent
                    if _GLITCH_SECONDS < pause <= _MOST_PAUSED_SECONDS - paused and due <= length:
                        silent, paused = silent + pause, paused + pause
                    lost = silent
                if silent:
                    yield from _silence(silent, frame.sample_rate)
                seconds, lost = seconds + lost + frame.samples / frame.sample_rate, 0.0
                yield frame
        tagged = kind in _MAY_HOLD_TAGS and seconds > 0
        whole = (tagged or not lost) and not truncation.is_cut_short(kind, container, file, furthest.values())
    except av.FFmpegError:
        whole = False
    if kind == "mov" and not seconds and not file.seekable():
        faults.append("an MP4 or MOV with its index at the end cannot be read from a pipe; save it to a file")
    elif not whole:
        faults.append(f"the file breaks off after {seconds:.1f} s" if seconds else "none of its audio can be decoded")


def _silence(seconds: float, rate: int) -> Iterator[av.AudioFrame]:
    for left in range(round(seconds * rate), 0, -_PIECE):
        yield _frame(np.zeros(min(left, _PIECE), np.float32), rate)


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
