"""Ctrl-C and `kill` stop a command in the same way, and never in the middle of a write."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn


class Interrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


class Deferred(Interrupt):
    """One that waited for a write to end."""


@contextmanager
def raised() -> Iterator[None]:
    """Inside, SIGINT and SIGTERM raise `Interrupt`."""
    with _handled_by(_raise):
        yield


@contextmanager
def deferred() -> Iterator[None]:
    """The first signal waits for the block's end. A second does not, since a write to a pipe may never end.

    Masking the signals would not do: another thread would take them, and Python would still run the handler here.
    """
    waiting: list[int] = []

    def hold(number: int, _: FrameType | None) -> None:
        waiting.append(number)
        if len(waiting) > 1:
            _raise(number)

    try:
        with _handled_by(hold):
            yield
    finally:
        if len(waiting) == 1:
            raise Deferred(waiting[0])


def _raise(number: int, _: FrameType | None = None) -> NoReturn:
    raise Interrupt(number)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """A signal that we were started to ignore, as a script's background job is, stays ignored."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {
        number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
