"""Decoding audio files, with PyAV."""

from collections.abc import Iterator
from itertools import chain
from os import PathLike

import av
import numpy as np

# FFmpeg would otherwise follow the addresses in a file that turns out to be a playlist.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}


def decode(path: str | PathLike[str], rate: int) -> Iterator[np.ndarray]:
    """The first audio stream, in pieces: float32, at `rate`, the mean of its channels."""
    # We open the file, because FFmpeg reads a name with a colon in it as a URL.
    with open(path, "rb") as file:
        if not file.peek(1):
            raise ValueError("the file is empty")
        try:
            with av.open(file, "r", container_options=_NO_PROTOCOLS, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise ValueError("the file has no audio stream")
                resampler = av.AudioResampler("flt", rate=rate)
                for frame in chain(container.decode(audio=0), [None]):
                    for piece in resampler.resample(frame):
                        yield piece.to_ndarray().reshape(piece.samples, -1).mean(1)
        except av.FFmpegError as error:
            raise ValueError(f"cannot be decoded as audio ({error.strerror})") from error
