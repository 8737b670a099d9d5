"""From the paths on the command line to audio files, and to the text to align."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

_AUDIO = "aac ac3 aif aifc aiff amr ape au caf flac m4a m4b mka mp2 mp3 oga ogg opus sph spx w64 wav weba wma wv"
_VIDEO = "3g2 3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv"
_EXTENSIONS = frozenset(f".{extension}" for extension in f"{_AUDIO} {_VIDEO}".split())


def is_media(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _EXTENSIONS


def find_audio(paths: Sequence[str]) -> tuple[list[str], list[Exception]]:
    """The files among `paths` and the media files in the folders among them, and what went wrong in looking."""
    found: list[str | Exception] = []
    for path in paths:
        try:
            is_folder = stat.S_ISDIR(os.stat(path).st_mode)
        except OSError as error:
            found.append(error)
            continue
        inside = list(_search(path, set())) if is_folder else [path]
        found += inside or [ValueError(f"{path}: the folder has no audio or video files")]
    return [item for item in found if isinstance(item, str)], [item for item in found if isinstance(item, Exception)]


def _search(folder: str, searched: set[Path]) -> Iterator[str | OSError]:
    real = Path(os.path.realpath(folder))
    if real in searched:
        return
    searched.add(real)
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield error
        return
    for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
        if os.path.isdir(path):
            # A link to a folder above would bring in files that nobody asked for.
            if not real.is_relative_to(os.path.realpath(path)):
                yield from _search(path, searched)
        # A broken link is kept, to be reported. A pipe is not, since it would never end.
        elif is_media(path) and (os.path.isfile(path) or not os.path.exists(path)):
            yield path


def read_text(path: str) -> str:
    """The words of a UTF-8 file, with single spaces between them."""
    if not os.path.exists(path):
        raise ValueError(f"{path}: no such file. TEXT is a file with the words in it, not the words themselves")
    try:
        text = Path(path).read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path}: not UTF-8 text, since it has NUL bytes; save it as UTF-8")
    # Files that were joined have byte order marks in the middle too.
    if not (words := text.replace("\ufeff", "").split()):
        raise ValueError(f"{path}: the file has no words")
    return " ".join(words)
