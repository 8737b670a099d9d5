"""CUDA graphs of a base model, for batches so small that the host would take longer than the GPU.

Kernels read the clips' lengths from tables on the device, so one graph serves every batch that fits its capacity.
A call copies its samples and tables in, replays, and copies its own frames out.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn.encoder_layer import is_fully_fused
from ..nn.fusing import is_linear
from ..ops import backend
from ..packing import Audio, Capacity, Layout
from . import routes, sharding
from .snapshot import Snapshot
from .stages import Frames, Stages, asks_for

LARGEST = Capacity(frames=4096, clips=64)
"""At 82 seconds of audio the GPU is as busy as the host, and a graph would only add its spare rows."""

SAMPLES = 2**22
"""Room for the audio, with any padding that it comes in."""

ATTRIBUTE = "_w2v2_graphs"
_CAPTURING = threading.Lock()


def bucket(frames: int, clips: int) -> Capacity:
    """Whole tiles of frames, and at most a quarter more. Spare clips cost little, so they go by powers of four."""
    step = max(64, 1 << max(0, (frames - 1).bit_length() - 3))
    return Capacity(-(-frames // step) * step, 4 ** -(-(clips - 1).bit_length() // 2))


class Recorder:
    """All that is CUDA's. The graphs share one pool of memory, so they must take turns."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        # PyTorch hands out each priority's few streams in turn, and we must not capture one that is in use.
        self._side = torch.cuda.Stream(device, priority=-2)
        self._last = torch.cuda.current_stream(device)

    def take_turn(self) -> None:
        if (stream := torch.cuda.current_stream(self._device)) != self._last:
            stream.wait_stream(self._last)
            self._last = stream

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        # Compiling cannot be captured. This run is not on the side stream, so that cuBLAS takes that stream's workspace
        # from our pool: one outside it could be freed under the graph.
        run()
        graph = torch.cuda.CUDAGraph()
        with _undisturbed(), torch.cuda.device(self._device), torch.cuda.stream(self._side):
            # Other threads go on pinning and copying. `torch.cuda.graph` would also stop to empty the caches.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        return graph.replay

    def close(self) -> None:
        self._last.synchronize()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """One capture at a time, and no garbage collection, which might destroy another graph and so spoil this one."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class _ReadsLengths(Exception):
    """An op took its plain form, which a graph would fix to one batch's lengths."""


class _Blind(Layout):
    """A layout that is known on the device alone."""

    def _refuse(self) -> Any:
        raise _ReadsLengths

    lengths = keys = longest = property(_refuse)  # type: ignore[assignment]


class _Graph(NamedTuple):
    spans: Tensor
    table: Tensor
    replay: Callable[[], None]


class Graphs:
    """Those of one model. A bucket is captured when it comes up for the second time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recorder: Any = None
        self._forget()

    @staticmethod
    def of(model: Any) -> "Graphs | None":
        """Those that `apply` gave a base model."""
        return model.__dict__.get(ATTRIBUTE)

    def __reduce__(self) -> tuple:
        """A copy of the model has other weights, and starts afresh."""
        return Graphs, ()

    def run(self, stages: Stages) -> tuple[Frames, Frames] | None:
        """What `stages.run()` would return, or None if this call has no graph."""
        audio, layout = stages.audio, stages.frames.layout
        with self._lock:
            if self._snapshot and not self._snapshot.is_in_place():
                self._forget()
            if not _fits(stages):
                return None
            capacity = bucket(layout.frames, layout.clips)
            key: tuple = capacity, audio.samples.dtype, *_precision(audio.samples)
            with torch.inference_mode():
                try:
                    graph = self._graphs.get(key) or self._capture(stages, key)
                except BaseException:
                    self._forget()  # A pool cannot be used again after its first capture has failed.
                    raise
                if graph is None:
                    return None
                self._recorder.take_turn()
                self._load(graph, stages, capacity)
                graph.replay()
            hidden, features = (stages.frames.holding(out[: layout.frames].clone()) for out in self._results[key[2]])
            if self._snapshot and self._roots == _roots(stages) and self._snapshot.is_unchanged():
                return hidden, features
            self._forget()
            return None

    def _forget(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None
        self._roots: tuple = ()
        self._snapshot: Snapshot | None = None
        self._graphs: dict[tuple, _Graph | None] = {}
        self._samples = torch.empty(0, device="cpu")
        self._results: dict[torch.dtype | None, list[Tensor]] = {}
        self._refused = False

    def _capture(self, stages: Stages, key: tuple) -> _Graph | None:
        if self._snapshot and not (self._roots == _roots(stages) and self._snapshot.is_unchanged()):
            self._forget()
        if self._refused or key not in self._graphs:
            self._graphs[key] = None
            return None
        device, capacity = stages.audio.samples.device, key[0]
        if not self._snapshot:
            self._roots = _roots(stages)
            self._snapshot = Snapshot(self._roots)
            if obstacle(stages.family, stages.model):
                self._refused = True
                return None
            self._recorder, self._samples = Recorder(device), torch.empty(SAMPLES, dtype=torch.float32, device=device)

        static, nothing = copy(stages), [0] * capacity.clips
        static.audio = Audio(self._samples.view(stages.audio.samples.dtype), nothing, nothing)
        layout = Layout([], device, capacity=capacity)
        static.frames = Frames(static.audio.samples, _Blind.of_tables(*layout.tables(), layout.frames), 1)
        graph = _Graph(static.audio.table, layout.table, lambda: None)

        def run() -> None:
            found = [frames.packed for frames in static.run()]
            if key[2] not in self._results:
                self._results[key[2]] = [one.new_empty(LARGEST.frames, one.shape[1]) for one in found]
            for result, one in zip(self._results[key[2]], found, strict=True):
                result[: len(one)].copy_(one)

        self._recorder.take_turn()
        self._load(graph, stages, capacity)
        try:
            with _uncached_casts(device, key[2]):
                graph = self._graphs[key] = graph._replace(replay=self._recorder.record(run))
        except _ReadsLengths:
            self._refused = True
            return None
        return graph

    def _load(self, graph: _Graph, stages: Stages, capacity: Capacity) -> None:
        audio = stages.audio
        spans = [*zip(audio.starts, audio.lengths, strict=True), *[(0, 0)] * (capacity.clips - len(audio.lengths))]
        graph.spans.copy_(torch.tensor(spans, device="cpu"), non_blocking=True)
        graph.table.copy_(Layout(stages.frames.layout.lengths, "cpu", capacity=capacity).table, non_blocking=True)
        self._samples.view(audio.samples.dtype)[: len(audio.samples)].copy_(audio.samples)


def obstacle(family: Any, model: Any) -> str | None:
    """Why `model`, as it is now, cannot be captured. A graph runs no Python, so nothing in it may need any."""
    encoder, projection = family.encoder(model), family.projection(model)
    stock = routes.feature_encoder(family, model) or routes.feature_projection(family, model)
    if stock or routes.encoder(family, model, False) or any(routes.layer(family, one) for one in encoder.layers):
        return "a part runs as a stock module"
    if any(map(sharding.is_sharded, encoder.layers)):
        return "the model is sharded"
    if not (is_linear(projection.projection) and all(map(is_fully_fused, encoder.layers))):
        return "a layer is wrapped, or has an activation that is not fused"
    if any(module.training for root in (model.feature_extractor, projection, encoder) for module in root.modules()):
        return "the model is in training mode"
    return None


def _roots(stages: Stages) -> tuple:
    return stages.model.feature_extractor, stages.family.projection(stages.model), stages.encoder


def _fits(stages: Stages) -> bool:
    samples, layout, model = stages.audio.samples, stages.frames.layout, stages.model
    return (
        0 < layout.frames <= LARGEST.frames
        and layout.clips <= LARGEST.clips
        and len(samples) <= SAMPLES
        and not (torch.is_grad_enabled() or model.training or isinstance(backend.choose(samples), str))
        and not any(asks_for(model, stages.kwargs, name) for name in ("output_hidden_states", "output_attentions"))
        and not (samples.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _precision(samples: Tensor) -> tuple:
    switches = (backend.dot_precision(torch.float32, conv=conv) for conv in (False, True))
    return backend.autocast_dtype(samples), *switches


def _uncached_casts(device: torch.device, autocast: torch.dtype | None) -> AbstractContextManager:
    """Autocast's cached copy of a weight would go stale, or be freed, under the graph."""
    return nullcontext() if autocast is None else torch.autocast(device.type, autocast, cache_enabled=False)
