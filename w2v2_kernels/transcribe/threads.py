"""The threads that decode files.

PyAV swallows an interrupt that arrives while it reads, so it is kept off the main thread. A read may block for ever,
so these are daemons, whereas Python would wait for those of a `ThreadPoolExecutor` on exit.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")

CLOSING_SECONDS = 1.0
"""A thread that is still blocked after this long ends when its read returns."""


class Pool:
    """Up to `size` threads, started as tasks arrive."""

    def __init__(self, size: int) -> None:
        self._size, self._closed = size, False
        self._threads: list[threading.Thread] = []
        self._tasks: SimpleQueue[tuple[Callable, Future] | None] = SimpleQueue()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((task, future))
        if len(self._threads) < self._size:
            thread = threading.Thread(target=self._work, name="w2v2-kernels", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        """Tasks that have not started are dropped."""
        self._closed, deadline = True, time.monotonic() + CLOSING_SECONDS
        for _ in range(self._size):
            self._tasks.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # The garbage collector may close us from anywhere.
                thread.join(deadline - time.monotonic())

    def _work(self) -> None:
        while (item := self._tasks.get()) and not self._closed:
            task, future = item
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
