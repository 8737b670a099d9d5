import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v2_kernels.packing import QUERY_TILE, Audio, Capacity, Layout


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=6), st.integers(1, 5))
def test_packing_keeps_each_clip_and_tiles_cover_it_once(lengths, spare):
    width = max(lengths) + spare
    layout, rows = Layout(lengths, "cpu"), torch.randn(len(lengths), width, 2)
    packed = layout.pack(rows)
    assert packed.equal(torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)]))
    assert layout.unpack(packed, width).equal(rows * layout.mask(width)[..., None])
    covered = [frame for row, end, _, _ in layout.tiles.tolist() for frame in range(row, min(row + QUERY_TILE, end))]
    assert sorted(covered) == list(range(sum(lengths)))


def test_tables_of_one_capacity_have_one_shape():
    shapes = {Layout(lengths, "cpu", capacity=Capacity(400, 3)).table.shape for lengths in ([400], [129, 129, 129], [])}
    assert len(shapes) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout([3, -1], "cpu"), "non-negative integer"),
        (lambda: Layout([1.5], "cpu"), "non-negative integer"),
        (lambda: Layout([3, 3], "cpu", capacity=Capacity(5, 2)), "do not fit"),
        (lambda: Layout([3], "cpu", keys=[4]), "do not fit"),
        (lambda: Layout([9], "cpu").pack(torch.ones(1, 8, 2)), "do not fit"),
        (lambda: Audio.from_rows(torch.ones(2, 8), [8, 9]), r"lengths \(8, 9\) do not fit"),
        (lambda: Audio.from_rows(torch.ones(8)), r"\[clips, samples\]"),
        (lambda: Audio.from_rows(torch.ones(1, 8, dtype=torch.int16)), "floating-point"),
        (lambda: Audio.from_packed(torch.ones(8), [5, 5]), "ends past"),
    ],
)
def test_bad_lengths_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
