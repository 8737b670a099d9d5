"""Best paths, on every back end, against brute force, a plain sweep of the whole lattice, and torchaudio."""

import itertools
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from w2v2_kernels.ctc import _native
from w2v2_kernels.ctc.paths import best_paths
from w2v2_kernels.ops import NonFiniteLogits, align

from ..support.routes import DTYPES

KERNELS = "_ctc_norms", "_align_sweep"


def solve(clips, targets, blank=0, device="cpu", packed=False):
    """Each clip's `Paths`. The padding is NaN."""
    logits = torch.cat(clips) if packed else pad_sequence(clips, batch_first=True, padding_value=torch.nan)
    frames, counts = (np.array([len(one) for one in each], np.int64) for each in (clips, targets))
    paths = best_paths(logits.to(device), frames, np.array([*itertools.chain(*targets)], np.int32), counts, blank)
    return [align.Paths(*own) for own in zip(*(np.split(field, frames.cumsum()[:-1]) for field in paths), strict=True)]


def emitted(path, labels, blank=0):
    return np.append(labels, blank).astype(int)[path.places]


def collapsed(tokens, blank=0):
    return [token for token, _ in itertools.groupby(tokens) if token != blank]


def whole_lattice(logits, labels, blank=0):
    """The places on the best path, by the definition in `ops.align`."""
    logits = logits.float().numpy()
    units = (np.minimum(logits.max(1, keepdims=True) - logits, align.MOST_NATS) * align.UNITS_PER_NAT).astype(np.int64)
    wildcard = np.where(logits.argmax(1) == blank, align.WILDCARD_ON_BLANK, align.WILDCARD_ON_SPEECH)
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    barred = np.where(states == np.roll(states, 2), np.inf, 0)
    costs, moves = np.array([np.inf] * 2 + [0] + [np.inf] * (len(states) - 1)), []
    for frame in np.column_stack([units, wildcard]):
        ways = np.stack([costs[2:], costs[1:-1], costs[:-2] + barred])
        moves.append(ways.argmin(0).astype(np.int8))
        costs[2:] = ways.min(0) + frame[states]
    state, places = len(states) - 1 - int(costs[-2] < costs[-1]), []
    for move in reversed(moves):
        places.append(state // 2 if state % 2 else -1)
        state -= int(move[state])
    return places[::-1]


def planted(frames, count, tokens=32, margin=12.0):
    """Noisy logits in which one path stands out, its labels, and its places."""
    labels = torch.randint(1, tokens, (count,))
    places = torch.full((frames,), -1)
    places[2 * torch.randperm(frames // 2)[:count].sort().values] = torch.arange(count)
    logits = torch.rand(frames, tokens) * 4
    logits[torch.arange(frames), torch.where(places < 0, 0, labels[places])] += margin
    return logits, labels.tolist(), places.numpy()


@pytest.fixture
def narrow(monkeypatch):
    """Strips of 32 places, so that short texts have several."""
    from w2v2_kernels.ops.align import kernels

    monkeypatch.setattr(kernels, "BLOCK", 32)
    return kernels


@pytest.mark.parametrize("blank", [0, 1, 2])
def test_against_brute_force(route, blank):
    a, b = (token for token in range(3) if token != blank)
    targets = [[a], [a, a], [a, b, a], [b, b, b], []]
    clips = [3 * torch.randn(frames, 3) for frames in (1, 6, 7, 5, 2)]
    for logits, labels, path in zip(clips, targets, solve(clips, targets, blank, route.device), strict=True):
        scores = logits.log_softmax(1).numpy()
        every = [one for one in itertools.product(range(3), repeat=len(logits)) if collapsed(one, blank) == labels]
        best = max(every, key=lambda one: scores[range(len(one)), one].sum())
        assert emitted(path, labels, blank).tolist() == list(best)
        expected = np.exp(scores[range(len(best)), best]) * (path.places >= 0)
        np.testing.assert_allclose(path.probabilities, expected, rtol=1e-5)
        assert path.heard.tolist() == logits.argmax(1).tolist()
    route.assert_ran(*KERNELS)


@DTYPES
def test_strips_ties_and_wildcards(route, narrow, dtype):
    """Whole logits make many ties. The texts end around the edge of a strip, and one has no spare frame."""
    route.require(dtype)
    targets = [torch.randint(1, 6, (count,)).tolist() for count in (31, 0, 32)] + [[1, 2, 5] * 22]
    clips = [torch.randint(-3, 3, (frames, 5)).to(dtype) for frames in (47, 0, 48, 66)]
    paths = solve(clips, targets, device=route.device, packed=dtype == torch.float32)
    assert [path.places.tolist() for path in paths] == list(map(whole_lattice, clips, targets))
    for logits, labels, path in zip(clips, targets, paths, strict=True):
        wild = emitted(path, labels) == 5
        np.testing.assert_allclose(path.probabilities[wild], logits.float().softmax(1).amax(1)[wild], rtol=1e-5)
    route.assert_ran(*KERNELS)


def test_long_clips_leave_the_gpu(triton_route, narrow, monkeypatch):
    monkeypatch.setattr(narrow, "MOST_STEPS", 20)
    clips, targets, places = zip(*(planted(frames, frames // 3) for frames in (90, 12, 60, 20)), strict=True)
    for packed in (False, True):
        paths = solve(clips, targets, device=triton_route.device, packed=packed)
        assert all(map(np.array_equal, (path.places for path in paths), places))
    assert [launch["total"] for name, launch in triton_route.launches if name == "_align_sweep"] == [32, 32]
    assert np.array_equal(solve(clips[:1], targets[:1], device=triton_route.device)[0].places, places[0])
    assert len(triton_route.launches) == 4


def test_extreme_logits(route):
    """They span 400, and the second label's token is impossible on every frame."""
    logits, labels, places = planted(12, 4, tokens=600, margin=400)
    logits[:, labels[1]] = -torch.inf
    (path,) = solve([logits], [labels], device=route.device)
    assert path.places.tolist() == whole_lattice(logits, labels)
    assert (path.places == places)[(places >= 0) & (places != 1)].all()
    assert path.probabilities[path.places >= 0].tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize(("value", "where"), [(torch.nan, 2), (-torch.nan, 0), (torch.inf, 1), (-torch.inf, ...)])
def test_frames_without_probabilities(route, value, where):
    clips = [torch.randn(3, 4), torch.randn(0, 4), torch.randn(6, 4)]
    clips[2][4, where] = value
    with pytest.raises(NonFiniteLogits, match=r"clip 2 .* frame 4"):
        solve(clips, [[1], [], [2, 3]], device=route.device)


@pytest.mark.parametrize("kind", ["flat", "ties", "errors", "other text", "missing speech"])
def test_the_band_loses_nothing(kind):
    """Long enough that the rows are not all kept, and the bound is raised several times."""
    logits, labels, _ = planted(2600, 700)
    if kind == "flat":
        logits = torch.randn_like(logits)
    elif kind == "ties":
        logits = torch.randint(3, logits.shape).float()
    elif kind == "errors":
        labels[::9] = torch.randint(1, 33, (len(labels[::9]),)).tolist()
        labels[300:400] = [32]
    elif kind == "other text":
        labels.reverse()
    else:
        labels = labels[-200:] + labels + labels[:200]
    assert solve([logits], [labels])[0].places.tolist() == whole_lattice(logits, labels)


def test_threads_and_torchaudio():
    forced_align = pytest.importorskip("torchaudio.functional").forced_align
    clips, targets, _ = zip(*(planted(200 + 50 * at, 20 * at + 1, margin=2) for at in range(12)), strict=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        paths = solve(clips, targets)
    finally:
        torch.set_num_threads(threads)
    for logits, labels, path in zip(clips, targets, paths, strict=True):
        tokens, _ = forced_align(logits.double().log_softmax(1)[None], torch.tensor([labels]))
        assert emitted(path, labels).tolist() == tokens[0].tolist()


def test_72000_frames_to_16000_labels(native):
    logits, labels, places = planted(72_000, 16_000)
    assert np.array_equal(solve([logits], [labels], device=native.device)[0].places, places)


@pytest.mark.parametrize(("frames", "first", "label"), [(5, 0, 1), (4, 1, 1), (4, 0, 4), (2, 0, 1)])
def test_the_extension_refuses_what_does_not_fit(frames, first, label):
    arrays = np.zeros((4, 3), np.float32), np.array([[0, frames, first, 2]]), np.full(2, label, np.int32)
    with pytest.raises(ValueError, match="do not fit"):
        _native.align(*arrays, 0, 1, np.empty((3, 5), np.int32))


WORST_CASE = """
import resource, sys, numpy as np, torch
from w2v2_kernels.ctc.paths import best_paths
clips, frames, count = map(int, sys.argv[1:])
torch.set_num_threads(clips)
logits, labels = torch.zeros(clips, frames, 32), np.random.randint(1, 32, clips * count, np.int32)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print("ready", flush=True)
best_paths(logits, np.full(clips, frames), labels, np.full(clips, count), 0)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is in Linux's units")
def test_memory_is_bounded_when_every_path_ties():
    """Two bits for each state would take 576 MB."""
    output = subprocess.check_output([sys.executable, "-c", WORST_CASE, "1", "72000", "16000"], text=True)
    assert int(output.split()[-1]) < 64_000


@pytest.mark.slow
def test_an_interrupt_ends_minutes_of_work():
    command = [sys.executable, "-c", WORST_CASE, "2", "1000000", "300000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=20)[1]
        finally:
            child.kill()


@pytest.mark.gpu
@DTYPES
def test_the_gpu_finds_the_cpus_paths(native, dtype):
    sizes = [(1750, 600), (5000, 1500), (40, 3), (30_000, 9000), (600, 255), (600, 256)] + [(500, 150)] * 200
    clips, targets, _ = zip(*(planted(*size, margin=2) for size in sizes), strict=True)
    clips = [clip.to(dtype) for clip in clips]
    found = solve(clips, targets, device=native.device, packed=True)
    native.assert_ran(*KERNELS)
    for ours, theirs in zip(found, solve(clips, targets, packed=True), strict=True):
        assert np.array_equal(ours.places, theirs.places)
        assert np.array_equal(ours.heard, theirs.heard)
        np.testing.assert_allclose(ours.probabilities, theirs.probabilities, rtol=1e-5)
