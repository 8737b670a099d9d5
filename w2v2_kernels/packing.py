"""The packed layout: the frames of every clip, end to end, in one channels-last `[frames, channels]` tensor."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

QUERY_TILE = 128
"""Frames per entry of a layout's tile table."""

Lengths = Sequence[int] | np.ndarray | Tensor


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
        offsets: `[clips + 1]`, the row at which each clip starts, then the end of the last.
        tiles: `[tiles, 4]`: a tile's first row, then its clip's end, start and number of keys. Spare tiles are zero.
    """

    def __init__(
        self,
        lengths: Lengths,
        device: torch.device | str,
        *,
        capacity: Capacity | None = None,
        keys: Lengths | None = None,
    ) -> None:
        self.lengths = host_lengths(lengths)
        self.keys = self.lengths if keys is None else host_lengths(keys)
        if len(self.keys) != len(self.lengths) or any(map(int.__gt__, self.keys, self.lengths)):
            raise ValueError(f"keys {self.keys} do not fit clips of {self.lengths} frames")
        starts = list(accumulate(self.lengths, initial=0))
        used = Capacity(starts[-1], len(self.lengths))
        self.frames, self.clips = capacity or used
        if used.frames > self.frames or used.clips > self.clips:
            raise ValueError(f"{used.clips} clips with {used.frames} frames do not fit {capacity}")
        self.exact = capacity is None

        tiles: list[int] = []
        # Long clips come first, so that the short tiles fill the end of a launch.
        for clip in sorted(range(used.clips), key=self.keys.__getitem__, reverse=True):
            start, end = starts[clip : clip + 2]
            for row in range(start, end, QUERY_TILE):
                tiles += row, end, start, self.keys[clip]
        if capacity is not None:
            tiles += [0] * (4 * (self.frames // QUERY_TILE + self.clips) - len(tiles))
        # With the tiles first both parts start on 16 bytes, whatever the clips, and Triton compiles one variant.
        self.table = upload(tiles + starts + [used.frames] * (self.clips - used.clips), np.int32, device)
        self.tiles = self.table[: len(tiles)].view(-1, 4)
        self.offsets = self.table[len(tiles) :]

    @classmethod
    def of_rows(cls, rows: Tensor, lengths: Lengths | None = None) -> Self:
        """The layout of a right-padded `[clips, width, channels]` batch. Without `lengths`, it has no padding."""
        if rows.dim() != 3:
            raise ValueError(f"expected [clips, frames, channels], not {tuple(rows.shape)}")
        return cls([rows.shape[1]] * rows.shape[0] if lengths is None else lengths, rows.device)

    def check(self, packed: Tensor) -> None:
        """Raise unless `packed` is a tensor in this layout. Kernels trust the table, so every op asks first."""
        if packed.shape[0] != self.frames or packed.device != self.table.device:
            raise ValueError(
                f"the layout is for {self.frames} frames on {self.table.device}, "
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
        return self.exact and self.lengths.count(width) == self.clips

    def mask(self, width: int) -> Tensor:
        """`[clips, width]`, true on each clip's own frames."""
        return torch.arange(width, device=self.table.device) < self.offsets.diff()[:, None]

    @cached_property
    def key_mask(self) -> Tensor:
        """`[clips, longest clip]`, true on each clip's keys."""
        keys = upload(self.keys, np.int32, self.table.device)
        return torch.arange(max(self.lengths), device=keys.device) < keys[:, None]

    def pack(self, padded: Tensor) -> Tensor:
        """`[clips, width, channels]` to `[frames, channels]`. The padding is never read."""
        clips, width = padded.shape[:2]
        if clips != self.clips or max(self.lengths, default=0) > width:
            raise ValueError(f"clips of {self.lengths} frames do not fit a tensor of shape {tuple(padded.shape)}")
        rows = padded.flatten(0, 1)
        if self.is_dense(width):
            return rows
        row, clip = self._rows_and_clips()
        return rows.index_select(0, (row - self.offsets[clip] + clip * width).clamp_(max=len(rows) - 1))

    def unpack(self, packed: Tensor, width: int, fill: Tensor | None = None) -> Tensor:
        """`[frames, channels]` to `[clips, width, channels]`, with zeros or the row `fill` in the padding."""
        self.check(packed)
        if self.is_dense(width):
            return packed.unflatten(0, (self.clips, width))
        if max(self.lengths, default=0) > width:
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

    def _rows_and_clips(self) -> tuple[Tensor, Tensor]:
        row = torch.arange(self.frames, dtype=torch.int32, device=self.table.device)
        return row, torch.bucketize(row, self.offsets[1:-1], out_int32=True, right=True)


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

    def clip(self, index: int) -> Tensor:
        """One clip's samples, as a view."""
        return self.samples.narrow(0, self.starts[index], self.lengths[index])

    def to_rows(self, width: int) -> Tensor:
        """`[clips, width]`, with zeros after each clip."""
        clips = map(self.clip, range(len(self.lengths)))
        return torch.stack([torch.nn.functional.pad(clip, (0, width - len(clip))) for clip in clips])


def host_lengths(lengths: Lengths) -> tuple[int, ...]:
    """`lengths` as Python integers. A tensor on a GPU costs one synchronisation."""
    array = np.asarray(lengths.tolist() if isinstance(lengths, Tensor) else lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"lengths must be one non-negative integer per clip, not {lengths}")
    return tuple(array.tolist())


def upload(values: Sequence | np.ndarray, dtype: type, device: torch.device | str) -> Tensor:
    # CUDA stages pageable memory before the copy returns, so there is no need to wait for the stream.
    return torch.from_numpy(np.array(values, dtype)).to(device, non_blocking=torch.device(device).type == "cuda")
