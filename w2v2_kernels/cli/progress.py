"""The progress bar, on standard error if that is a terminal."""

import sys

from tqdm import tqdm

from ..transcribe.files import duration
from . import interrupts

_FILES_BAR = "{percentage:3.0f}%|{bar}| {n}/{total} files{postfix} [{elapsed}<{remaining}]"
_TIME_BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
_NO_BAR = "{desc} [{elapsed}]"
_CHEAP_DRAWS_PER_SECOND = 200


class Progress:
    """It counts files, or with only one, its seconds of audio."""

    def __init__(self, files: list[str]) -> None:
        shown = sys.stderr.isatty()
        self._by_file, self._seconds = len(files) > 1, 0.0
        with interrupts.deferred():  # PyAV would swallow it.
            total = len(files) if self._by_file else duration(files[0]) if shown else None
        layout = _FILES_BAR if self._by_file else _TIME_BAR if total else _NO_BAR
        self._bar = tqdm(
            total=total, bar_format=layout, disable=not shown, leave=False, dynamic_ncols=True, miniters=0, smoothing=0
        )

    def audio_done(self, seconds: float) -> None:
        self._seconds += seconds
        done = f"{self._bar.format_interval(self._seconds)} of audio"
        if self._by_file:
            self._bar.set_postfix_str(done, refresh=False)
            self._bar.update(0)
        else:
            self._bar.set_description_str(done, refresh=False)
            # A file's header may understate its length.
            self._bar.update(min(self._seconds, self._bar.total or 0) - self._bar.n)

    def file_done(self) -> None:
        self._bar.update(self._by_file)
        # A batch's files finish together, so tqdm would draw only the first and be stale until the next batch.
        if self._bar.n < _CHEAP_DRAWS_PER_SECOND * self._bar.format_dict["elapsed"]:
            self._bar.refresh()

    def close(self) -> None:
        self._bar.close()
