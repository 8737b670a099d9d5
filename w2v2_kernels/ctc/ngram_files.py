"""Opens n-gram model files for the readers in csrc/lm."""

import gzip
import mmap
import os
import zlib
from io import BufferedReader

from . import _native

_GZIP = b"\x1f\x8b"
_KENLM = _native.KENLM_START
_OTHER_ARCHIVES = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
# More than gzip achieves on ARPA text, which is about 3. Too low a guess only costs the tables some growing.
_GZIP_RATIO = 4


def read(path: str | os.PathLike[str]) -> _native.NgramModel:
    """An ARPA file, plain or gzipped, or a KenLM binary. Its first bytes tell which; its name does not matter.

    Raises:
        ValueError: The file is not a sound model. The message names it, and the line or byte.
        OSError: It cannot be read.
    """
    with open(path, "rb") as file:
        try:
            return _read_any(file)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None


def _read_any(file: BufferedReader) -> _native.NgramModel:
    start, size = file.peek(len(_KENLM)), os.fstat(file.fileno()).st_size
    if not start:
        raise ValueError("byte 0: the file is empty")
    if start.startswith(_GZIP):
        return _read_gzip(file, size)
    if start.startswith(_KENLM):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return _native.read_kenlm(mapped)
    for magic, name in _OTHER_ARCHIVES.items():
        if start.startswith(magic):
            raise ValueError(f"byte 0: the file is compressed with {name}; unpack it first")
    return _native.read_arpa(file.read, size)


def _read_gzip(file: BufferedReader, size: int) -> _native.NgramModel:
    try:
        with gzip.GzipFile(fileobj=file) as unpacked:
            if unpacked.peek(len(_KENLM)).startswith(_KENLM):
                return _native.read_kenlm(unpacked.read())
            return _native.read_arpa(unpacked.read, _GZIP_RATIO * size)
    except EOFError:
        raise ValueError(f"byte {size}: the gzip stream is truncated") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"byte {file.tell()}: the gzip stream is corrupt at or before this byte ({error})") from None
