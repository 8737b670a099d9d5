"""`ops.greedy`, on every back end, against a loop over frames."""

import random
from itertools import groupby

import numpy as np
import pytest
import torch

import w2v2_kernels as wk

from .support.routes import DTYPES

# The interpreter's NumPy warns about the NaN and infinities that these tests plant.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

KERNELS = ("_label_frames", "_count_runs", "_write_runs")


def naive(logits, blank):
    logits = logits.detach().cpu().double()
    frames = zip(range(len(logits)), logits.argmax(1).tolist(), logits.softmax(1).amax(1).tolist(), strict=True)
    for token, run in groupby(frames, key=lambda frame: frame[1]):
        indices, _, probabilities = zip(*run, strict=True)
        if token != blank:
            yield token, indices[0], indices[-1] + 1, max(probabilities)


def assert_as_naive(runs, clips, blank=0):
    expected = [list(naive(clip, blank)) for clip in clips]
    assert np.diff(runs.offsets).tolist() == [len(clip) for clip in expected]
    rows = np.array([run for clip in expected for run in clip]).reshape(-1, 4)
    np.testing.assert_array_equal(np.stack([runs.tokens, runs.starts, runs.ends], 1), rows[:, :3])
    np.testing.assert_allclose(runs.confidences, rows[:, 3], rtol=1e-5)


def speech(frames, tokens, dtype=torch.float32):
    """Logits in which the best token holds for about three frames."""
    best = torch.randint(tokens, (frames + 1,))[(torch.rand(frames) < 0.3).cumsum(0)]
    return torch.randn(frames, tokens).scatter_add_(1, best[:, None], torch.full((frames, 1), 5.0)).to(dtype)


def padded(clips, device, fill=torch.nan, extra=2):
    rows = clips[0].new_full((len(clips), max(map(len, clips)) + extra, clips[0].shape[1]), fill)
    for row, clip in zip(rows, clips, strict=True):
        row[: len(clip)] = clip
    return rows.to(device), [len(clip) for clip in clips]


def packed(clips, device, spare=0):
    lengths = [len(clip) for clip in clips]
    capacity = wk.packing.Capacity(sum(lengths) + spare, len(clips) + 2) if spare else None
    logits = torch.cat([*clips, clips[0].new_full((spare, clips[0].shape[1]), torch.nan)])
    return logits.to(device), wk.Layout(lengths, device, capacity=capacity)


@DTYPES
@pytest.mark.parametrize("tokens", [3, 32, 154, 1030])  # Less than a block, a whole one, a ragged one, and three.
def test_padded_and_packed(route, tokens, dtype):
    route.require(dtype)
    clips = [speech(frames, tokens, dtype) for frames in (0, 11, 1, 0, 6, 0)]
    for layout in (padded, packed):
        assert_as_naive(wk.ops.greedy(*layout(clips, route.device), blank=1), clips, blank=1)
    route.assert_ran(*KERNELS)


def test_random_batches(route):
    draw = random.Random(0)
    for _ in range(12):
        tokens = draw.choice([2, 3, 5, 33])
        blank = draw.randrange(tokens)
        # Whole numbers make ties common.
        clips = [speech(draw.randrange(30), tokens).div(3).round() for _ in range(draw.randint(1, 5))]
        batch = draw.choice([padded(clips, route.device), packed(clips, route.device, spare=draw.choice([0, 9]))])
        assert_as_naive(wk.ops.greedy(*batch, blank), clips, blank)


def test_ties_and_minus_infinity_across_blocks_of_a_large_vocabulary(route):
    logits = torch.randn(1, 4, 50_000 if route.name == "cuda" else 10_001)
    logits[0, 0, [700, 701, 9000]] = 9
    logits[0, 1, :9999] = -torch.inf
    logits[0, 2, -1] = 400
    logits[0, 3] = 0
    assert_as_naive(wk.ops.greedy(logits.to(route.device), blank=5), logits, blank=5)


def test_runs_cross_tiles_but_not_clips(route):
    clips = [speech(frames, 4) for frames in (3300, 796, 30)]
    # A run that covers a whole tile and peaks in it, and one token on both sides of two joins, one at a tile's edge.
    clips[0][1000:2100, 2] = 9
    clips[0][1500, 2] = 15
    clips[0][-3:, 1] = clips[1][:3, 1] = clips[1][-3:, 3] = clips[2][:3, 3] = 20
    assert_as_naive(wk.ops.greedy(*packed(clips, route.device)), clips)


def test_every_frame_is_a_token(route):
    logits = torch.eye(3)[1:].repeat(2, 5, 1)
    assert_as_naive(wk.ops.greedy(logits.to(route.device), [10, 10]), logits)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.mT.contiguous().mT,
        lambda x: x[::2, 1::3],
        lambda x: x[..., 1:6],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x.flatten()[1:-7].view(1, -1, 8),
    ],
    ids=["time-major", "tokens-first", "stepped", "fewer-tokens", "expanded", "unaligned"],
)
def test_views(route, view):
    logits = view(speech(36, 8).view(3, 12, 8).to(route.device))
    before = logits.clone()
    assert_as_naive(wk.ops.greedy(logits), logits)
    assert torch.equal(logits, before)


def test_logits_that_need_gradients_take_the_kernels(route):
    logits = speech(9, 5)[None].to(route.device).requires_grad_()
    assert_as_naive(wk.ops.greedy(logits), logits)
    route.assert_ran(*KERNELS)


def test_float64_keeps_its_precision(route):
    logits = torch.tensor([[[1.0, 1.0 + 1e-12]]], dtype=torch.float64, device=route.device)
    assert wk.ops.greedy(logits).tokens.tolist() == [1]


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4)])
def test_nothing_to_decode(route, shape):
    runs = wk.ops.greedy(torch.zeros(shape, device=route.device))
    assert runs.offsets.tolist() == [0] * (shape[0] + 1)


def test_lengths_in_every_form(route):
    clips = [speech(frames, 5) for frames in (7, 0, 12)]
    logits, lengths = padded(clips, route.device)
    on_device = torch.tensor(lengths, device=route.device)
    for form in (np.array(lengths), torch.tensor(lengths), on_device.int(), on_device.repeat_interleave(2)[::2]):
        assert_as_naive(wk.ops.greedy(logits, form), clips)


@pytest.mark.parametrize("lengths", [[4, 6], [-1, 5], [2**32 + 1, 5], [5], [[5, 5]], [5.0, 5.0]], ids=str)
def test_bad_lengths(route, lengths):
    logits = torch.randn(2, 5, 4, device=route.device)
    for form in (lengths, torch.tensor(lengths, device=route.device)):
        with pytest.raises(ValueError, match="lengths"):
            wk.ops.greedy(logits, form)


@pytest.mark.parametrize("fault", [[0, torch.nan, 0], [torch.nan] * 3, [torch.inf, 0, 0], [-torch.inf] * 3], ids=str)
def test_a_frame_with_no_probabilities_is_named(route, fault):
    clips = [speech(frames, 3) for frames in (5, 0, 8, 4)]
    clips[2][0] = torch.tensor(fault)
    for layout in (padded, packed):
        with pytest.raises(ValueError, match="clip 2 are NaN or infinite at frame 0"):
            wk.ops.greedy(*layout(clips, route.device))


def test_bad_logits():
    for logits in (torch.zeros(5, 4), torch.zeros(1, 5, 4, dtype=torch.long)):
        with pytest.raises(ValueError, match=r"floating-point, and \[clips, frames, tokens\]"):
            wk.ops.greedy(logits)
    with pytest.raises(ValueError, match="the blank is token 4"):
        wk.ops.greedy(torch.zeros(1, 5, 4), blank=4)
    with pytest.raises(ValueError, match="the layout is for 6 frames"):
        wk.ops.greedy(torch.zeros(5, 4), wk.Layout([6], "cpu"))


def test_one_copy_to_the_host(triton_route, monkeypatch):
    logits, lengths = padded([speech(frames, 5) for frames in (7, 12)], triton_route.device)
    lengths = torch.tensor(lengths, device=triton_route.device)
    wk.ops.greedy(logits, lengths)
    if triton_route.interpreted:
        # The interpreter copies every operand itself, so all that can be seen here is that lengths are left unread.
        monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: pytest.fail("the lengths were read"))
        assert len(wk.ops.greedy(logits, lengths).offsets) == 3
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as waits:
            wk.ops.greedy(logits, lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@pytest.mark.gpu
def test_offsets_past_32_bits():
    logits = torch.zeros(2, 220_000, 10_000, dtype=torch.float16, device="cuda")
    logits[1, -3:, 9_999] = 30
    runs = wk.ops.greedy(logits)
    assert [array.tolist() for array in runs[:4]] == [[0, 0, 1], [9_999], [219_997], [220_000]]


@pytest.mark.gpu
def test_more_tiles_than_one_block_of_counts():
    logits = speech(1_100_000, 4)[None]
    assert_as_naive(wk.ops.greedy(logits.cuda()), logits)
