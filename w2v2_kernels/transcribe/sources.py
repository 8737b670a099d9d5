"""From what a user passes to a recording whose samples can be read in pieces."""

import io
import numbers
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..ctc import Transcript
from . import arrays
from .arrays import Samples
from .threads import Pool

_Bytes = bytes | bytearray | memoryview
Source = str | os.PathLike[str] | _Bytes | IO[bytes] | np.ndarray | Tensor | list[float] | Mapping[str, Any]
_Opener = Callable[[], AbstractContextManager[Any]]

_SMALL_FILE = 2**25
_RATES = range(1000, 768_001)
"""Anything else is a slip, such as kilohertz, and upsampling from it could fill the memory."""


class AudioError(ValueError):
    """One input cannot be transcribed. The message starts with its path or its index.

    Attributes:
        partial: The transcript of the rest, if only a part was damaged or missing.
    """

    partial: Transcript | None = None


@dataclass(eq=False, slots=True)
class Recording:
    """One input, from the moment that it is taken to its result.

    Attributes:
        pieces: Mono float32 at the model's rate.
        ready: Whether reading them takes no work.
        held: How many samples, or bytes of a file, it keeps in memory until it has been read.
        fault: The first thing that went wrong.
    """

    index: int
    name: str
    pieces: Generator[Samples, None, None]
    ready: bool = False
    held: int = 0
    fault: str | None = None
    result: Transcript | AudioError | None = None

    def conclude(self, transcript: Transcript | None) -> None:
        if self.fault:
            error = AudioError(f"{self.name}: {self.fault}")
            error.partial, self.result = transcript, error
        else:
            if transcript and transcript.error:
                transcript.error = f"{self.name}: {transcript.error}"
            self.result = transcript


def is_one(audio: object) -> bool:
    """Whether `audio` is one source, as opposed to an iterable of them."""
    if isinstance(audio, list | tuple):
        return bool(audio) and isinstance(audio[0], numbers.Real)
    if isinstance(audio, np.ndarray):
        return audio.dtype.kind not in "OU"  # A column of paths or of arrays.
    if isinstance(audio, str | _Bytes | Tensor | Mapping) or hasattr(audio, "read"):
        return True
    # A map-style dataset is iterable through its `__getitem__` alone.
    return not (isinstance(audio, Iterable) or hasattr(audio, "__len__"))


def check_rate(rate: Any) -> int:
    """Columns give their numbers as floats, NumPy scalars and tensors."""
    number = rate.item() if isinstance(rate, np.generic | np.ndarray | Tensor) else rate
    if not isinstance(number, int | float) or not _RATES[0] <= number <= _RATES[-1]:
        raise ValueError(f"sampling_rate must be from {_RATES[0]} to {_RATES[-1]} samples a second, not {rate!r}")
    return round(number)


def recording(source: Any, index: int, rate: int, given: int | None = None, *, copy: bool = False) -> Recording:
    """Nothing is decoded yet. A source that is wrong gives a recording with a `fault`, which keeps its place.

    Args:
        rate: The model's.
        given: That of an array which does not say.
        copy: Whether the caller may write to an array or a file, or delete it, before it has been read.
    """
    name = f"clip {index}"
    try:
        source, given = _unwrapped(source, given or rate)
        if isinstance(source, str | os.PathLike):
            name = os.fsdecode(source)
            opened, held = _kept(source) if copy else (partial(open, source, "rb"), 0)
            return Recording(index, name, _decoded(opened, rate), held=held)
        if isinstance(source, _Bytes):
            data = bytes(source)
            return Recording(index, name, _decoded(partial(_in_memory, data), rate), held=len(data))
        if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
            opened, held = _copied(source)
            return Recording(index, name, _decoded(opened, rate), held=held)
        if hasattr(source, "__getitem__") and not hasattr(source, "__len__") and not np.isscalar(source):
            return Recording(index, name, _from_decoder(source, rate))
        array, given = arrays.checked(source), check_rate(given)
        if isinstance(array, Tensor) and given != rate:
            array = arrays.checked(array.cpu())
        elif copy and not (isinstance(source, np.memmap) and source.mode == "r"):
            array = array.clone() if isinstance(array, Tensor) else array.copy("K")
    except Exception as error:
        nothing = _from_array(np.empty((0, 1), np.float32), rate, rate)
        return Recording(index, name, nothing, ready=True, fault=reason(error))
    return Recording(index, name, _from_array(array, given, rate), given == rate and arrays.is_ready(array), len(array))


def read_file(path: str | os.PathLike[str], rate: int) -> Tensor:
    """All of a local file's audio, in mono at `rate`."""
    with closing(Pool(1)) as pool:
        pieces = pool.submit(lambda: list(_decoded(partial(open, path, "rb"), rate))).result()
    return torch.from_numpy(np.concatenate([np.empty(0, np.float32), *pieces]))


def reason(error: Exception) -> str:
    """Without the path, which starts our messages anyway."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _unwrapped(source: Any, rate: Any) -> tuple[Any, Any]:
    """What a dictionary of `datasets` or of the pipeline holds, and its rate."""
    if not isinstance(source, Mapping):
        return source, rate
    if (own := source.get("sampling_rate")) is not None:
        rate = own
    for key in ("audio", "array", "raw", "bytes", "path"):
        if (inner := source.get(key)) is not None:
            if isinstance(inner, list) and inner and not is_one(inner) and key == "audio":
                raise ValueError('this is a batch of rows: pass its "audio" column')
            return _unwrapped(inner, rate)
    raise ValueError(f'a dictionary needs "audio", "array", "raw", "bytes" or "path", and this has {list(source)}')


def _kept(path: str | os.PathLike[str]) -> tuple[_Opener, int]:
    """A file that may be deleted or, if it is small, written again before it is decoded, and the bytes kept of it."""
    file = open(path, "rb")  # noqa: SIM115  Decoding closes it.
    if not 0 < os.fstat(file.fileno()).st_size <= _SMALL_FILE:
        return lambda: file, 0
    with file:
        data = file.read()
    return partial(_in_memory, data, file.name), len(data)


def _copied(file: Any) -> tuple[_Opener, int]:
    """The same for the rest of a file object, which may be closed, be refilled, or share its position with others."""
    copy = tempfile.SpooledTemporaryFile(_SMALL_FILE)  # noqa: SIM115  Decoding closes it.
    try:
        shutil.copyfileobj(file, copy)
    except BaseException:
        copy.close()
        raise
    size = copy.tell()
    copy.seek(0)
    if size > _SMALL_FILE:
        return lambda: copy, 0
    with copy:
        if not size:
            raise ValueError("the file object is empty or at its end; call seek(0) after writing to it")
        return partial(_in_memory, copy.read(), str(getattr(file, "name", ""))), size


def _in_memory(data: bytes, name: str = "") -> BinaryIO:
    raw: Any = io.BytesIO(data)
    raw.name = name  # FFmpeg tells some formats by their extension.
    return io.BufferedReader(raw)


def _decoded(opened: _Opener, rate: int) -> Generator[np.ndarray, None, None]:
    """We open files ourselves, because FFmpeg reads a name with a colon in it as a URL."""
    from .files import decode  # Arrays at the model's rate need no PyAV.

    with opened() as file:
        yield from decode(file, rate)


def _from_decoder(decoder: Any, rate: int) -> Generator[Samples, None, None]:
    """`datasets` yields these, and they decode when they are indexed."""
    try:
        array, given = decoder["array"], decoder["sampling_rate"]
    except (LookupError, RuntimeError, TypeError) as error:
        raise ValueError(f"this {type(decoder).__name__} gives no audio ({error})") from error
    yield from _from_array(arrays.checked(array), check_rate(given), rate)


def _from_array(array: Samples, given: int, rate: int) -> Generator[Samples, None, None]:
    if given == rate:
        yield from arrays.pieces(array)
    else:
        from .files import resample

        yield from resample(arrays.converted(np.asarray(array)), given, rate)
