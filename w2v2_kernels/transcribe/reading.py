"""Reading recordings ahead of the model, in threads and in bounded memory.

A task reads one window and ends, so no thread of the pool ever waits for room, and closing waits for no more than that.
Several long recordings take turns, since one thread decodes far more slowly than a GPU transcribes. The order of the
windows does not depend on which thread is quicker.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple

from .sources import Recording
from .threads import Pool
from .windows import Cutter, Window

PATIENCE_SECONDS = 0.1
"""How long the caller's iterable may take, in all, before what it has given is finished."""
LONG_PATIENCE_SECONDS = 1.0
"""The same for a window of a file, which may be on a slow network."""
_AHEAD_PER_THREAD = 8


class Limits(NamedTuple):
    """The threads that decode, and how many samples the caller's arrays may hold ahead."""

    threads: int
    samples: int


def read(
    recordings: Iterator[Recording], cutter: Cutter, limits: Limits, *, prompt: bool
) -> Generator[Window | None, None, None]:
    """The windows of `recordings`, each one's in order and their first ones in order.

    None says that the next will be long in coming, so that whatever has been started should be finished. An exception
    from `recordings` is raised after the windows of all that came before it, and a None.

    Args:
        prompt: Results are awaited one by one, so they should not wait for slow `recordings` to fill a batch.
    """
    pool = Pool(limits.threads)
    intake = _Intake(recordings, lambda one: _Reader(one, cutter, pool), limits, prompt)
    turns: deque[_Reader] = deque()
    try:
        while True:
            if not turns:
                yield from intake.catch_up()
            if _has_room(turns, limits.threads, limits.samples) and (reader := intake.take()):
                turns.append(reader)
            if not turns:
                break
            for _ in range(len(turns)):
                yield from turns[0].wait()
                window = turns[0].take()
                if window.last:
                    turns.popleft()
                else:
                    turns.rotate(-1)
                yield window
    finally:
        pool.close()
        for reader in (*turns, *intake.ahead):
            reader.close()
    if intake.error:
        yield None
        raise intake.error


class _Reader:
    """One recording's windows, each read while the one before it is in use."""

    def __init__(self, recording: Recording, cutter: Cutter, pool: Pool) -> None:
        self.held, self.ready = recording.held, recording.ready
        self._windows = cutter.windows(recording)
        self._pool = None if recording.ready else pool
        self._next = self._read_ahead()

    def wait(self) -> Iterator[None]:
        if self._next and not self._next.done() and not wait([self._next], LONG_PATIENCE_SECONDS).done:
            yield None

    def take(self) -> Window:
        window = self._next.result() if self._next else next(self._windows)
        self._next = None if window.last else self._read_ahead()
        return window

    def close(self) -> None:
        with suppress(ValueError):  # A thread is blocked in it, and will drop it.
            self._windows.close()

    def _read_ahead(self) -> Future[Window] | None:
        return self._pool.submit(self._windows.__next__) if self._pool else None


class _Intake:
    """Takes recordings in the caller's thread, and starts to read them."""

    def __init__(
        self, recordings: Iterator[Recording], start: Callable[[Recording], _Reader], limits: Limits, prompt: bool
    ) -> None:
        self.ahead: deque[_Reader] = deque()
        self.error: Exception | None = None
        self._recordings, self._start, self._limits = recordings, start, limits
        self._ended, self._waited, self._patience = False, 0.0, PATIENCE_SECONDS if prompt else float("inf")

    def catch_up(self) -> Iterator[None]:
        """A None, once all that a slow iterable gave has been taken. Only then is it asked again."""
        if self._waited > self._patience and not self.ahead:
            yield None
            self._waited = 0.0

    def take(self) -> _Reader | None:
        try:
            while not self._ended and self._waited <= self._patience and self._wants_more():
                since = time.monotonic()
                recording = next(self._recordings, None)
                # The waits add up, or a steady trickle would hold results back until it had filled a batch.
                self._waited += time.monotonic() - since
                if recording is None:
                    self._ended = True
                else:
                    self.ahead.append(self._start(recording))
        except Exception as error:
            self.error, self._ended = error, True
        return self.ahead.popleft() if self.ahead else None

    def _wants_more(self) -> bool:
        """Asking early serves only to keep the threads busy, and the iterable may block."""
        if self.ahead and self.ahead[-1].ready:
            return False
        return _has_room(self.ahead, _AHEAD_PER_THREAD * self._limits.threads, self._limits.samples)


def _has_room(readers: deque[_Reader], count: int, samples: int) -> bool:
    return not readers or (len(readers) < count and sum(reader.held for reader in readers) < samples)
