"""From batches of windows to each recording's result, in order.

On a GPU a batch is enqueued before the one ahead of it is decoded. While the model runs batch n, the host therefore
decodes n - 1, hands out its results, and gathers and uploads n + 1.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ctc import Transcript
from ..ops import NonFiniteLogits
from ..packing import Audio, Layout
from . import batching
from .decoding import Decoding, Stream
from .sources import AudioError, Recording
from .windows import Joiner, Window


class Model(NamedTuple):
    """`logits` may write to its audio, and what it returns must outlast its next call."""

    logits: Callable[[Audio], tuple[Tensor, Layout]]
    device: torch.device
    rate: int


class _Launched(NamedTuple):
    windows: list[Window]
    logits: Tensor
    layout: Layout
    done: torch.cuda.Event | None


def batches_ahead(device: torch.device) -> int:
    """The CPU has finished a batch when the call returns, so holding its results back would gain nothing."""
    return int(device.type == "cuda")


class Pipeline:
    """Serves one call. `progress` is told the seconds of audio in each batch that is done."""

    def __init__(self, model: Model, decoding: Decoding, progress: Callable[[float], object] | None) -> None:
        self._model, self._decoding, self._progress = model, decoding, progress
        self._launched: deque[_Launched] = deque()
        self._unreported: deque[Recording] = deque()
        self._long: dict[Recording, tuple[Joiner, Stream]] = {}

    def run(self, batches: Iterable[list[Window]]) -> Iterator[Transcript | AudioError]:
        """Each recording's result. An empty batch has all before it finished."""
        ahead = batches_ahead(self._model.device)
        try:
            for batch in batches:
                if batch:
                    self._launch(batch)
                self._collect(leave=ahead if batch else 0)
                yield from self._finished()
        except (Exception, KeyboardInterrupt):
            self._collect(leave=0)
            yield from self._finished()
            raise

    @torch.inference_mode()
    def _launch(self, windows: list[Window]) -> None:
        self._unreported.extend(window.recording for window in windows if not window.frame)
        audio = batching.pack([window.samples for window in windows], self._model.device, aside=bool(self._launched))
        logits, layout = self._model.logits(audio)
        self._launched.append(_Launched(windows, logits, layout, batching.mark(logits.device)))

    def _collect(self, leave: int) -> None:
        while len(self._launched) > leave:
            windows, logits, layout, done = self._launched.popleft()
            try:
                with torch.inference_mode(), batching.after(done if self._launched else None, logits.device):
                    self._decode(windows, logits, layout)
            except BaseException:
                self._launched.clear()  # Their windows would be joined across a hole.
                raise
            if self._progress:
                self._progress(sum(window.fresh for window in windows) / self._model.rate)

    def _finished(self) -> Iterator[Transcript | AudioError]:
        while self._unreported and (result := self._unreported[0].result) is not None:
            self._unreported.popleft()
            yield result

    def _decode(self, windows: list[Window], logits: Tensor, layout: Layout) -> None:
        whole = [at for at, window in enumerate(windows) if window.whole]
        if len(whole) == len(windows):
            self._decode_whole(windows, logits, layout)
            return
        if whole:
            rows = layout.split(logits)
            self._decode_whole([windows[at] for at in whole], *_packed([rows[at] for at in whole]))

        settled: dict[Recording, list[Tensor]] = {}
        for window, own in zip(windows, layout.split(logits.float().cpu()), strict=True):
            if not window.whole:
                settled.setdefault(window.recording, []).extend(self._join(window, own, logits.dtype))
        for recording, pieces in settled.items():
            if pieces:
                self._long[recording][1].feed(torch.cat(pieces))
        for window in windows:
            if window.last and not window.whole:
                window.recording.conclude(self._long.pop(window.recording)[1].finish())

    def _decode_whole(self, windows: list[Window], logits: Tensor, layout: Layout) -> None:
        transcripts: list[Transcript] | list[None]
        try:
            transcripts = self._decoding.whole(logits, layout, [window.recording.index for window in windows])
        except NonFiniteLogits:
            # NaN stays within its clip all the way here, so sound audio need never be searched for it.
            if len(windows) > 1:
                for window, own in zip(windows, layout.split(logits), strict=True):
                    self._decode_whole([window], *_packed([own]))
                return
            self._blame(windows[0], logits.dtype)
            transcripts = [None]
        for window, transcript in zip(windows, transcripts, strict=True):
            unread = window.recording.fault and not len(window.samples)
            window.recording.conclude(None if unread else transcript)

    def _join(self, window: Window, logits: Tensor, dtype: torch.dtype) -> list[Tensor]:
        if not window.frame:
            self._long[window.recording] = Joiner(), self._decoding.stream(window.recording.index)
        # The first test is the cheap one. A logit of -inf fails it, and is fine as long as its frame has others.
        if not np.isfinite(logits.numpy()).all() and not logits.amax(1).isfinite().all():
            self._blame(window, dtype)
            logits = self._decoding.pause(*logits.shape)
        return self._long[window.recording][0].add(window, logits)

    def _blame(self, window: Window, dtype: torch.dtype) -> None:
        samples = window.samples.cpu().numpy() if isinstance(window.samples, Tensor) else window.samples
        start = window.frame * self._decoding.decoder.frame_seconds
        if (broken := np.flatnonzero(~np.isfinite(samples))).size:
            fault = f"the audio holds NaN or infinity at {start + broken[0] / self._model.rate:.1f} s"
        else:
            fault = "the model gave NaN or infinity" + ("" if window.whole else f" from {start:.1f} s")
            fault += "; try bfloat16 or float32" if dtype == torch.float16 else ""
        window.recording.fault = window.recording.fault or fault


def _packed(clips: list[Tensor]) -> tuple[Tensor, Layout]:
    return torch.cat(clips), Layout([len(clip) for clip in clips], clips[0].device)
