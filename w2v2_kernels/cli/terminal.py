"""Standard output and standard error, which may share a screen with the progress bar."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

PROGRAM = "w2v2-kernels"


def complain(error: Exception | str) -> None:
    if isinstance(error, OSError) and error.filename and error.strerror:
        error = f"{error.filename}: {error.strerror}"
    with _bar_hidden():
        print(f"{PROGRAM}: {error}", file=sys.stderr)


def set_output_encoding() -> None:
    """A terminal gets what it can show. A pipe gets UTF-8 in any locale, and names as the bytes that they are."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="backslashreplace")
        else:
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def show(text: str) -> None:
    with _bar_hidden():
        print(text, end="", flush=True)


@contextmanager
def _bar_hidden() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from tqdm import tqdm

    with tqdm.external_write_mode():
        yield
