"""The packed layout: the frames of every clip, end to end, in one channels-last `[frames, channels]` tensor."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

QUERY_TILE = 128
"""Frames per entry of a layout's tile table."""

NAMESPACE = "w2v2_kernels"
"""Of our operators in `torch.ops`."""

Lengths = Sequence[int] | np.ndarray | Tensor


def is_traced() -> bool:
    """Whether a compiler is recording this call. Lengths then stay in tensors, or it would take them for constants."""
    return is_dynamo_compiling() or is_exporting()


class Capacity(NamedTuple):
    """Room for frames and clips. Launch grids and buffer sizes depend on a layout's capacity and on nothing else."""

    frames: int
    clips: int


class Layout:
    """Where each clip's frames lie in a packed tensor.

    Everything that kernels read is in `table`, on the device. A CUDA graph captured with one layout therefore serves
    any other of the same capacity, once that one's table is copied over this one's.

    Args:
        lengths: Frames in each clip.
        device: Where the packed tensors live.
        capacity: Spare room. Packed tensors then have `capacity.frames` rows, and the spare ones mean nothing.
        keys: How many leading frames of each clip attention may look at. By default, all.

    Attributes:
        exact: Whether there is no `capacity`, and so no spare row.
        longest: The frames in the longest clip.
        offsets: `[clips + 1]`, the row at which each clip starts, then the end of the last.
        tiles: `[tiles, 4]`: a tile's first row, then its clip's end, start and number of keys. Spare tiles are zero.
    """

    _width: int | None = None
    """For a compiler, which cannot see the lengths: that of every clip, if they are known to be alike."""

    def __init__(
        self,
        lengths: Lengths,
        device: torch.device | str,
        *,
        capacity: Capacity | None = None,
        keys: Lengths | None = None,
    ) -> None:
        self.exact = capacity is None
        if is_traced():
            lengths = torch.as_tensor(lengths)
            self._trace(lengths, keys, device, capacity or (lengths.sum().item(), len(lengths)), lengths.max().item())
            return
        self.lengths = host_lengths(lengths)
        self.keys = self.lengths if keys is None else host_lengths(keys)
        if len(self.keys) != len(self.lengths) or any(map(int.__gt__, self.keys, self.lengths)):
            raise ValueError(f"keys {self.keys} do not fit clips of {self.lengths} frames")
        starts = list(accumulate(self.lengths, initial=0))
        used = Capacity(starts[-1], len(self.lengths))
        self.frames, self.clips = capacity or used
        if used.frames > self.frames or used.clips > self.clips:
            raise ValueError(f"{used.clips} clips with {used.frames} frames do not fit {capacity}")
        self.longest = max(self.lengths, default=0)

        tiles: list[int] = []
        # Long clips come first, so that the short tiles fill the end of a launch.
        for clip in sorted(range(used.clips), key=self.keys.__getitem__, reverse=True):
            start, end = starts[clip : clip + 2]
            for row in range(start, end, QUERY_TILE):
                tiles += row, end, start, self.keys[clip]
        if capacity is not None:
            tiles += [0] * (4 * _most_tiles(self.frames, self.clips) - len(tiles))
        # With the tiles first both parts start on 16 bytes, whatever the clips, and Triton compiles one variant.
        self.table = upload(tiles + starts + [used.frames] * (self.clips - used.clips), np.int32, device)
        self.tiles, self.offsets = self.table[: len(tiles)].view(-1, 4), self.table[len(tiles) :]

    def _trace(self, lengths: Tensor, keys: Lengths | None, device: Any, size: tuple[Any, int], longest: Any) -> None:
        (self.frames, self.clips), self.longest = size, longest
        torch._check(self.frames >= 0)
        keys = None if keys is None else torch.as_tensor(keys)
        self.tiles, self.offsets = _tables(lengths, keys, *size, torch.device(device))

    @classmethod
    def of_rows(cls, rows: Tensor, lengths: Lengths | None = None) -> Self:
        """The layout of a right-padded `[clips, width, channels]` batch. Without `lengths`, it has no padding."""
        if rows.dim() != 3:
            raise ValueError(f"expected [clips, frames, channels], not {tuple(rows.shape)}")
        clips, width, _ = rows.shape
        return cls.of_rectangle(clips, width, rows.device) if lengths is None else cls(lengths, rows.device)

    @classmethod
    def of_rectangle(cls, clips: int, width: int, device: torch.device, keys: Lengths | None = None) -> Self:
        """`clips` clips of `width` frames each."""
        if not is_traced():
            return cls([width] * clips, device, keys=keys)
        layout = cls.__new__(cls)
        layout.exact, layout._width = True, width
        layout._trace(torch.full((clips,), width, device="cpu"), keys, device, (clips * width, clips), width)
        return layout

    @classmethod
    def of_tables(cls, tiles: Tensor, offsets: Tensor, exact: bool, frames: int) -> Self:
        """The inverse of `tables`, for the inside of an operator. It reads the lengths back only if it needs them."""
        layout = cls.__new__(cls)
        layout.tiles, layout.offsets, layout.exact = tiles, offsets, exact
        layout.frames, layout.clips = frames, len(offsets) - 1
        return layout

    def tables(self) -> tuple[Tensor, Tensor, bool]:
        """What an operator takes in the layout's place."""
        return self.tiles, self.offsets, self.exact

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        return tuple(self.offsets.diff().tolist())

    @cached_property
    def keys(self) -> tuple[int, ...]:
        by_start = {start: keys for _, end, start, keys in self.tiles.tolist() if end}
        return tuple(length and by_start[start] for start, length in zip(accumulate((0, *self.lengths)), self.lengths))  # noqa: B905

    def check(self, packed: Tensor) -> None:
        """Raise unless `packed` is a tensor in this layout. Kernels trust the table, so every op asks first."""
        if packed.shape[0] != self.frames or packed.device != self.offsets.device:
            raise ValueError(
                f"the layout is for {self.frames} frames on {self.offsets.device}, "
                f"but the tensor has {packed.shape[0]} on {packed.device}"
            )

    def split(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Each clip's rows, as views."""
        return packed[: sum(self.lengths)].split(list(self.lengths))

    def join(self, clips: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        if spare := self.frames - sum(self.lengths):
            clips = [*clips, clips[0].new_zeros(spare, *clips[0].shape[1:])]
        return clips[0] if len(clips) == 1 else torch.cat(list(clips))

    def is_dense(self, width: int) -> bool:
        """Whether the clips fill a `[clips, width]` rectangle, so that packing is a change of view."""
        if is_traced():
            return self._width is not None and self._width == width
        return self.exact and self.lengths.count(width) == self.clips

    def zero_spare(self, packed: Tensor) -> Tensor:
        """`packed` with zeros in its spare rows, from where NaN would reach the gradient of a weight."""
        if self.exact:
            return packed
        spare = torch.arange(self.frames, device=packed.device) >= self.offsets[-1]
        return packed.masked_fill(spare.view(-1, *[1] * (packed.dim() - 1)), 0)

    def mask(self, width: int) -> Tensor:
        """`[clips, width]`, true on each clip's own frames."""
        return torch.arange(width, device=self.offsets.device) < self.offsets.diff()[:, None]

    @cached_property
    def key_mask(self) -> Tensor:
        """`[clips, longest clip]`, true on each clip's keys."""
        keys = upload(self.keys, np.int32, self.offsets.device)
        return torch.arange(self.longest, device=keys.device) < keys[:, None]

    def pack(self, padded: Tensor) -> Tensor:
        """`[clips, width, channels]` to `[frames, channels]`. The padding is never read."""
        clips, width = padded.shape[:2]
        if clips != self.clips or self._exceeds(width):
            raise ValueError(f"clips of {self.lengths} frames do not fit a tensor of shape {tuple(padded.shape)}")
        rows = padded.flatten(0, 1)
        if self.is_dense(width):
            return rows
        row, clip = self._rows_and_clips()
        return rows.index_select(0, (row - self.offsets[clip] + clip * width).clamp_(max=rows.shape[0] - 1))

    def unpack(self, packed: Tensor, width: int, fill: Tensor | None = None) -> Tensor:
        """`[frames, channels]` to `[clips, width, channels]`, with zeros or the row `fill` in the padding."""
        self.check(packed)
        if self.is_dense(width):
            return packed.unflatten(0, (self.clips, width))
        if self._exceeds(width):
            raise ValueError(f"clips of {self.lengths} frames do not fit a width of {width}")
        row = self.offsets[:-1, None] + torch.arange(width, device=packed.device)
        row = row.where(row < self.offsets[1:, None], self.frames)
        fill = packed.new_zeros(packed.shape[1]) if fill is None else fill
        return torch.cat([packed, fill[None]]).index_select(0, row.flatten()).unflatten(0, (self.clips, width))

    def close_gaps(self, spaced: Tensor, gap: int) -> Tensor:
        """Pack rows that have `gap` spare rows between each clip and the next."""
        if self.clips == 1:
            return spaced
        row, clip = self._rows_and_clips()
        return spaced.index_select(0, row.add_(clip, alpha=gap))

    def _exceeds(self, width: int) -> bool:
        if is_traced():
            torch._check(self.longest <= width, lambda: "a clip has more frames than its row")
            return False
        return self.longest > width

    def _rows_and_clips(self) -> tuple[Tensor, Tensor]:
        row = torch.arange(self.frames, dtype=torch.int32, device=self.offsets.device)
        # Spare rows go with the last clip.
        ends = self.offsets[1:] if self.exact else self.offsets[1:-1]
        return row, torch.bucketize(row, ends, out_int32=True, right=True)


def _most_tiles(frames: int, clips: int) -> int:
    return frames // QUERY_TILE + clips


@torch.library.custom_op(f"{NAMESPACE}::layout", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _tables(
    lengths: Tensor, keys: Tensor | None, frames: int, clips: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    layout = Layout(lengths, device, capacity=Capacity(frames, clips), keys=keys)
    return layout.tiles, layout.offsets.clone()


@_tables.register_fake
def _(lengths: Tensor, keys: Tensor | None, frames: int, clips: int, device: torch.device) -> tuple[Tensor, ...]:
    shapes = (_most_tiles(frames, clips), 4), (clips + 1,)
    return tuple(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes)


class Audio:
    """Clips of audio in one flat tensor, which may hold anything between them.

    Attributes:
        table: `[clips, 2]` on the device, each clip's start and length in samples.
    """

    def __init__(self, samples: Tensor, starts: Lengths, lengths: Lengths) -> None:
        if samples.dim() != 1 or not samples.is_floating_point():
            raise ValueError(f"samples must be flat and floating-point, not {samples.dtype} {tuple(samples.shape)}")
        self.samples = samples.contiguous()
        self.starts, self.lengths = host_lengths(starts), host_lengths(lengths)
        spans = list(zip(self.starts, self.lengths, strict=True))
        if max(map(sum, spans), default=0) > len(samples):
            raise ValueError(f"a clip ends past the last of {len(samples)} samples")
        self.table = upload(spans, np.int64, samples.device)

    @classmethod
    def from_rows(cls, rows: Tensor, lengths: Lengths | None = None) -> Self:
        """The clips of a right-padded `[clips, samples]` batch. Without `lengths`, every sample is audio."""
        if rows.dim() != 2:
            raise ValueError(f"audio must have shape [clips, samples], not {tuple(rows.shape)}")
        clips, width = rows.shape
        lengths = [width] * clips if lengths is None else host_lengths(lengths)
        if len(lengths) != clips or max(lengths, default=0) > width:
            raise ValueError(f"lengths {lengths} do not fit audio of shape {tuple(rows.shape)}")
        return cls(rows.reshape(-1), [clip * width for clip in range(clips)], lengths)

    @classmethod
    def from_packed(cls, samples: Tensor, lengths: Lengths) -> Self:
        """Clips that lie end to end in `samples`."""
        lengths = host_lengths(lengths)
        return cls(samples, list(accumulate(lengths, initial=0))[:-1], lengths)

    @classmethod
    def of_table(cls, samples: Tensor, table: Tensor) -> Self:
        """The clips that the `table` of another `Audio` describes."""
        return cls(samples, *table.cpu().view(-1, 2).T)

    def clip(self, index: int) -> Tensor:
        """One clip's samples, as a view."""
        return self.samples.narrow(0, self.starts[index], self.lengths[index])

    def to_rows(self, width: int) -> Tensor:
        """`[clips, width]`, with zeros after each clip."""
        clips = map(self.clip, range(len(self.lengths)))
        return torch.stack([torch.nn.functional.pad(clip, (0, width - len(clip))) for clip in clips])


def host_lengths(lengths: Lengths) -> tuple[int, ...]:
    """`lengths` as Python integers. A tensor on a GPU costs one synchronisation."""
    if isinstance(lengths, Tensor) and torch.jit.is_tracing():
        raise RuntimeError("the tracer would fix these lengths in its graph: export the modules of wk.nn instead")
    array = np.asarray(lengths.tolist() if isinstance(lengths, Tensor) else lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"lengths must be one non-negative integer per clip, not {lengths}")
    return tuple(array.tolist())


def upload(values: Sequence | np.ndarray, dtype: type, device: torch.device | str) -> Tensor:
    # CUDA stages pageable memory before the copy returns, so there is no need to wait for the stream.
    return torch.from_numpy(np.array(values, dtype)).to(device, non_blocking=torch.device(device).type == "cuda")
