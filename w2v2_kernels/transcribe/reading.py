"""Reading recordings ahead of the model, in threads and in bounded memory.

A task reads one window and ends, so no thread of the pool ever waits for room, and closing waits for no more than that.
Several long recordings take turns, since one thread decodes far more slowly than a GPU transcribes. The order of the
windows does not depend on which thread is quicker.
"""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import torch

from .sources import Recording
from .windows import Cutter, Window

PATIENCE_SECONDS = 0.02
"""How long finished work may wait for the caller's iterable to fill a batch."""
LONG_PATIENCE_SECONDS = 1.0
"""The same for a window of a file, which may be on a slow network, and how long closing waits for the iterable."""
_AHEAD_PER_THREAD = 8
_NAME = "w2v2-kernels"


class Limits(NamedTuple):
    """The threads that decode, which may be none, and how many samples the caller's arrays may hold ahead."""

    threads: int
    samples: int


def read(
    recordings: Iterator[Recording], cutter: Cutter, limits: Limits, *, may_block: bool
) -> Generator[Window | None, None, None]:
    """The windows of `recordings`, each one's in order and their first ones in order.

    None says that the next will be long in coming, so that whatever has been started should be finished. An exception
    from `recordings` is raised after the windows of all that came before it, and a None.

    Args:
        may_block: Take the recordings in a thread, because the next may come only after a result has been seen.
    """
    pool = ThreadPoolExecutor(limits.threads, _NAME) if limits.threads else None
    intake = (_ThreadedIntake if may_block else _Intake)(recordings, lambda one: _Reader(one, cutter, pool), limits)
    turns: deque[_Reader] = deque()
    try:
        while True:
            if not turns:
                yield from intake.wait()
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
        intake.close()
        if pool:
            pool.shutdown(cancel_futures=True)
        for reader in (*turns, *intake.ahead):
            reader.close()
    if intake.error:
        yield None
        raise intake.error


class _Reader:
    """One recording's windows, each read while the one before it is in use."""

    def __init__(self, recording: Recording, cutter: Cutter, pool: ThreadPoolExecutor | None) -> None:
        self.held = recording.held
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
        self._windows.close()

    def _read_ahead(self) -> Future[Window] | None:
        return self._pool.submit(self._windows.__next__) if self._pool else None


class _Intake:
    """Takes recordings in the caller's thread, and starts to read them."""

    def __init__(self, recordings: Iterator[Recording], start: Callable[[Recording], _Reader], limits: Limits) -> None:
        self.ahead: deque[_Reader] = deque()
        self.error: BaseException | None = None
        self._recordings, self._start, self._limits = recordings, start, limits
        self._ended = False

    def wait(self) -> Iterator[None]:
        """Until `take` has a recording or there are no more, with a None first if that takes long."""
        return iter(())

    def take(self) -> _Reader | None:
        try:
            while not self._ended and self._has_room():
                self._admit(next(self._recordings, None))
        except Exception as error:
            self.error, self._ended = error, True
        return self.ahead.popleft() if self.ahead else None

    def close(self) -> None:
        self._ended = True

    def _has_room(self) -> bool:
        return _has_room(self.ahead, _AHEAD_PER_THREAD * self._limits.threads, self._limits.samples)

    def _admit(self, recording: Recording | None) -> None:
        if recording is None:
            self._ended = True
        elif not self._ended:
            self.ahead.append(self._start(recording))


class _ThreadedIntake(_Intake):
    """Takes them in a thread of its own, with the caller's context variables and CUDA stream."""

    def __init__(self, recordings: Iterator[Recording], start: Callable[[Recording], _Reader], limits: Limits) -> None:
        super().__init__(recordings, start, limits)
        self._changed = threading.Condition()
        self._patience = PATIENCE_SECONDS
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        run = contextvars.copy_context().run
        self._thread = threading.Thread(target=run, args=(self._fill, stream), name=_NAME, daemon=True)
        self._thread.start()

    def wait(self) -> Iterator[None]:
        # The waits add up, or a steady trickle would hold results back until it had filled a batch.
        since = time.monotonic()
        if self.ahead or self._wait(max(self._patience, 0)):
            self._patience -= time.monotonic() - since
        else:
            yield None
            self._patience = PATIENCE_SECONDS
            self._wait(None)

    def take(self) -> _Reader | None:
        with self._changed:
            self._changed.notify_all()
            return self.ahead.popleft() if self.ahead else None

    def close(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
        # Nothing can end a thread that is blocked in the caller's code. It ends when that returns.
        if self._thread is not threading.current_thread():
            self._thread.join(LONG_PATIENCE_SECONDS)

    def _wait(self, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self.ahead) or self._ended, seconds)

    def _fill(self, stream: torch.cuda.Stream | None) -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)
            while not self._ended:
                recording = next(self._recordings, None)
                with self._changed:
                    self._admit(recording)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._ended or self._has_room())
        except BaseException as error:
            with self._changed:
                self.error, self._ended = error, True
                self._changed.notify_all()


def _has_room(readers: deque[_Reader], count: int, samples: int) -> bool:
    return not readers or (len(readers) < count and sum(reader.held for reader in readers) < samples)
