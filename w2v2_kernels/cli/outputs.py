"""Where results go: standard output, one file, or a file each in a folder.

Making an output checks its place and settles which inputs are `pending`. Nothing is written before the first result.
"""

import errno
import io
import itertools
import json
import os
import shutil
import tempfile
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from . import terminal
from .inputs import is_media

Existing = Literal["refuse", "resume", "overwrite"]
_LineReader = Callable[[str], tuple[str, str | None]]

LEDGER = ".w2v2-kernels.jsonl"
"""In a folder of results: which recording each is of, and whether that was damaged. Neither shows in a subtitle."""
_ONE_LINE = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


def table_row(file: str, text: str, fault: str | None) -> str:
    return f"{file.translate(_ONE_LINE)}\t{text}" + (f"\t{fault.translate(_ONE_LINE)}\n" if fault else "\n")


def read_row(line: str) -> tuple[str, str | None]:
    file, _, *fault = line.split("\t", 2)
    return file, fault[0] if fault else None


def read_json(line: str) -> tuple[str, str | None]:
    record = json.loads(line)
    return record["file"], record.get("error")


class Output:
    """Standard output, and what the other places have in common.

    Attributes:
        faults: What was wrong with the recordings whose results are kept from an earlier run.
    """

    faults: Sequence[str] = ()

    def __init__(self, files: list[str]) -> None:
        self.pending = files
        terminal.set_output_encoding()

    def write(self, file: str, text: str, fault: str | None) -> None:
        terminal.show(text)

    def close(self) -> None:
        pass


class OneFile(Output):
    """All results in one file, each added whole.

    Args:
        read_line: Finds the input's name and its fault in a line. None where the file holds one input's result.
        inputs: Every file that the command reads.
    """

    def __init__(
        self,
        path: str,
        files: list[str],
        existing: Existing,
        read_line: _LineReader | None,
        inputs: Iterable[str],
    ) -> None:
        self.path, self.pending = path, files
        self._file: io.FileIO | None = None
        if os.path.isdir(path) or not os.path.basename(path):
            raise ValueError(f"{path}: --output takes a file. For a folder, use --output-dir")
        if is_media(path):
            raise ValueError(f"{path}: --output takes a file for the results, and this is the name of a recording")
        _refuse_inputs([path], inputs)
        # A device, a pipe or an empty file has nothing to lose.
        occupied = os.path.isfile(path) and os.path.getsize(path) > 0
        if occupied and existing == "refuse":
            raise FileExistsError(errno.EEXIST, "the file exists", path)
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise ValueError(f"{path}: cannot be written to")
        self._replacing = occupied and existing == "overwrite"
        if self._replacing or not os.path.exists(path):
            _check_writable(os.path.dirname(os.path.realpath(path)))
        if occupied and existing == "resume":
            if not read_line:
                raise ValueError(f"{path}: the file does not say which recording it is of. Use --overwrite")
            done = self._listed(read_line)
            self.pending = [file for file in files if _line_key(file) not in done]
            self.faults = [fault for file in files if (fault := done.get(_line_key(file)))]

    def write(self, file: str, text: str, fault: str | None) -> None:
        with _named_in_errors(self.path):
            if self._replacing:
                _replace(os.path.realpath(self.path), text)
                self._replacing = False
                return
            # It stays open, or the reader of a named pipe would take the first result for the last.
            self._file = self._file or open(self.path, "ab", buffering=0)  # noqa: SIM115
            _write_whole(self._file, text)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _listed(self, read_line: _LineReader) -> dict[bytes, str | None]:
        listed = {}
        with open(self.path, encoding="utf-8", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    file, fault = read_line(line[: line.index("\n")])
                    listed[_line_key(file)] = fault
                except (ValueError, KeyError, TypeError, AttributeError):
                    raise ValueError(f"{self.path}, line {number}: not a whole result in this format") from None
        return listed


class Folder(Output):
    """A file for each input, placed as the inputs are placed below the folder that holds all of `paths`."""

    def __init__(
        self,
        folder: str,
        files: list[str],
        existing: Existing,
        paths: Sequence[str],
        extension: str,
        inputs: Iterable[str],
    ) -> None:
        self._folder, self._overwrite = folder, existing == "overwrite"
        self._targets = {file: os.path.join(folder, name) for file, name in _names(files, paths, extension).items()}
        self.pending = list(self._targets)
        present = [target for target in self._targets.values() if os.path.lexists(target)]
        _refuse_inputs(present, inputs)
        if present and existing == "refuse":
            others = f", and so do {len(present) - 1} more" if len(present) > 1 else ""
            raise FileExistsError(errno.EEXIST, f"the file exists{others}", present[0])
        if existing == "resume":
            self.pending = [file for file, target in self._targets.items() if not os.path.isfile(target)]
            self.faults = list(self._kept_faults())
        for place in {_nearest_existing(os.path.dirname(self._targets[file])) for file in self.pending}:
            _check_writable(place)

    def write(self, file: str, text: str, fault: str | None) -> None:
        target = self._targets[file]
        if not self._overwrite and os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "something else has made this file, which is kept", target)
        with _named_in_errors(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            entry = {"result": os.path.relpath(target, self._folder), "file": os.path.realpath(file), "error": fault}
            # The entry comes first, so that no result is ever without one.
            with open(os.path.join(self._folder, LEDGER), "ab", buffering=0) as ledger:
                _write_whole(ledger, json.dumps(entry) + "\n")
            _replace(target, text)

    def _kept_faults(self) -> Iterator[str]:
        """Refuses a file that is not known to be the result of its recording."""
        entries = {}
        with suppress(FileNotFoundError), open(os.path.join(self._folder, LEDGER), "rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    entries[entry["result"]] = entry["file"], entry["error"]
        for file, target in self._targets.items():
            if os.path.isfile(target):
                source, fault = entries.get(os.path.relpath(target, self._folder), (None, None))
                if source != os.path.realpath(file):
                    known = f"is the result of {source}, not" if source else "is not known to be the result"
                    raise ValueError(f"{target}: the file {known} of {file}. Use another folder, or --overwrite")
                if fault:
                    yield fault


def _names(files: list[str], paths: Sequence[str], extension: str) -> dict[str, str]:
    """A name keeps the input's extension, which tells a.wav from a.mp3, and its result from a user's a.txt."""
    root = os.path.commonpath([os.path.abspath(path if os.path.isdir(path) else f"{path}/..") for path in paths])
    names, seen, taken = {}, set(), set()
    for file in files:
        if (identity := (os.path.abspath(file), os.path.realpath(file))) in seen:
            continue
        seen.add(identity)
        stem = os.path.relpath(file, root)
        numbered = (f"{stem}.{number}{extension}" for number in itertools.count(2))
        names[file] = next(name for name in itertools.chain([stem + extension], numbered) if _folded(name) not in taken)
        taken.add(_folded(names[file]))
    return names


def _folded(name: str) -> str:
    """What a file system that ignores case and the form of accents sees. Results get copied to those too."""
    return unicodedata.normalize("NFD", name).casefold()


def _line_key(file: str) -> bytes:
    """The same for a path and for what either format reads back."""
    return os.path.abspath(file).translate(_ONE_LINE).encode(errors="surrogateescape")


def _refuse_inputs(targets: Collection[str], inputs: Iterable[str]) -> None:
    """By inode, which sees through links and other spellings."""
    if present := {_inode(target): target for target in targets if os.path.isfile(target)}:
        for path in inputs:
            if os.path.isfile(path) and (target := present.get(_inode(path))):
                raise ValueError(f"{target}: the output would overwrite the input {path}")


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _nearest_existing(folder: str) -> str:
    while folder and not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return folder or os.curdir


def _check_writable(folder: str) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"{folder}: cannot write there ({error.strerror})") from None


def _write_whole(file: io.FileIO, text: str) -> None:
    """If the disk fills, the part that was added is taken back."""
    size = os.fstat(file.fileno()).st_size
    left = memoryview(text.encode(errors="surrogateescape"))
    try:
        while left:
            left = left[file.write(left) :]
    except BaseException:
        with suppress(OSError):
            file.truncate(size)
        raise


def _replace(path: str, text: str) -> None:
    """At every moment, `path` is as it was or has the whole of `text`."""
    draft = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.part")
    try:
        with open(draft, "xb", buffering=0) as file:
            if os.path.isfile(path):
                shutil.copymode(path, draft)
            _write_whole(file, text)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.remove(draft)


@contextmanager
def _named_in_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
