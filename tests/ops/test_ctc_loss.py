import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import w2v2_kernels as wk
from w2v2_kernels.ops.ctc_loss import kernels
from w2v2_kernels.ops.ctc_loss.labels import MAX_LABELS

from ..support.gradients import assert_gradients, with_gradients
from ..support.models import assert_parity
from ..support.routes import DTYPES

KERNELS = "_ctc_norms", "_ctc_sweep", "_ctc_gradient"


def stock(logits, labels, lengths, blank=0, reduction="none", zero_infinity=False):
    """As transformers computes it."""
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)).transpose(0, 1)
    flat = torch.tensor([label for row in labels for label in row], dtype=torch.int64, device=logits.device)
    return F.ctc_loss(log_probs, flat, lengths, list(map(len, labels)), blank, reduction, zero_infinity)


def assert_as_stock(logits, labels, lengths, **options):
    options = {"reduction": "none"} | options
    assert_gradients(
        lambda x: wk.ctc_loss(x, labels, lengths, **options),
        lambda x: stock(x, labels, lengths, **options),
        logits,
        dtype=logits.dtype,
    )


def loss_and_gradient(logits, *arguments, **options):
    logits = logits.detach().requires_grad_()
    loss = wk.ctc_loss(logits, *arguments, **{"reduction": "none"} | options)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


def transcript(count, tokens, blank=0):
    return ((torch.randint(1, tokens, (count,)) + blank) % tokens).tolist()


@DTYPES
def test_against_stock(route, dtype):
    """The first clip passes a tile of frames and ends with a batch of steps, and the second has one path."""
    logits = route.randn(3, 25, 40, dtype=dtype, scale=3)
    assert_as_stock(logits, [[5, 5, 0, 7, 5, 38], [1, 1, 2], [3]], [24, 4, 1], blank=39, reduction="mean")
    route.assert_ran(*KERNELS)


@pytest.mark.parametrize(("tokens", "blank", "reduction"), [(3, 1, "sum"), (10_000, 4_321, "none")])
def test_vocabularies(route, tokens, blank, reduction):
    labels = [[0, tokens - 1, 0, 0]]
    assert_as_stock(route.randn(1, 7, tokens, scale=3), labels, [7], blank=blank, reduction=reduction)
    route.assert_ran(*KERNELS)


def test_autocast_leaves_float32_alone(route):
    logits = route.randn(1, 6, 5)
    with torch.autocast(route.device.type, torch.float16):
        found = loss_and_gradient(logits, [[1, 2]])
    assert found[0].dtype == torch.float32 and all(map(torch.equal, found, loss_and_gradient(logits, [[1, 2]])))


def test_float64_is_plain_and_exact(route):
    logits = route.randn(2, 6, 5, dtype=torch.float64)
    assert_as_stock(logits, [[1, 2], [4]], [6, 3])
    assert not route.launches


def test_strips(triton_route, monkeypatch):
    """Three strips, the last with only the final blank, and a repeated label across the first seam."""
    monkeypatch.setattr(kernels, "BLOCKS", {4: 4})
    assert_as_stock(triton_route.randn(2, 12, 6), [[1, 2, 3, 4, 4, 5, 1, 2], [2, 1, 3]], [12, 5])


def test_more_labels_than_a_tile_of_the_gradient(route):
    assert_as_stock(route.randn(1, 71, 70), [transcript(66, 70)], [71], reduction="sum")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [127, 128, 255, 256, 511, 512, 4096])
@pytest.mark.parametrize("tokens", [40, 1000])
def test_every_block(native, count, tokens):
    labels = [transcript(count, tokens), transcript(count // 3, tokens)]
    logits, lengths = native.randn(2, 2 * count, tokens, scale=3), [2 * count, count]
    assert_as_stock(logits, labels, lengths)
    first = loss_and_gradient(logits, labels, lengths)
    assert all(all(map(torch.equal, first, loss_and_gradient(logits, labels, lengths))) for _ in range(20))
    assert wk.ctc_loss(logits, labels, lengths, reduction="none").equal(first[0])
    native.assert_ran(*KERNELS)


def test_a_confident_model(route):
    """The loss and its gradient are small differences here, as they are late in training."""
    path = torch.tensor([0, 1, 1, 0, 0, 2, 0, 2, 3, 0, 0, 0, 4, 4, 0], device=route.device)
    clips = 1 if route.interpreted else 32
    assert_as_stock(route.randn(clips, 15, 8) + 10 * F.one_hot(path, 8), [[1, 2, 2, 3, 4]] * clips, [15] * clips)


def test_a_great_loss_costs_the_gradient_no_accuracy(triton_route):
    """A first frame that costs 65,536 makes the logarithms as large as a very long clip does."""
    logits, labels = triton_route.randn(1, 15, 6), [[1, 2, 3]]
    logits[0, 0, :5] = -65_536
    ours = with_gradients(lambda x: wk.ctc_loss(x, labels, reduction="none"), [logits])[1]
    same, exact = (with_gradients(lambda x: stock(x, labels, [15]), [x])[1] for x in (logits, logits.double()))
    assert (ours - exact)[:, 1:].norm() < 0.01 * (same - exact)[:, 1:].norm()


def test_padding_strides_and_layouts_change_nothing(route):
    logits, labels, lengths = route.randn(3, 7, 5), [[1, 2], [], [3]], [7, 0, 3]
    expected, gradient = loss_and_gradient(logits, labels, lengths)
    layout = wk.Layout(lengths, route.device)
    real = layout.mask(7)[..., None]
    assert not gradient.masked_select(~real).any()

    strided = logits.where(real, torch.nan).permute(2, 1, 0).contiguous().permute(2, 1, 0)
    found = loss_and_gradient(strided, labels, lengths)
    torch.testing.assert_close(found, (expected, gradient))

    roomy = wk.Layout(lengths, route.device, capacity=wk.Capacity(40, 5))
    found = loss_and_gradient(F.pad(layout.pack(logits), (0, 0, 0, 30), value=torch.nan), labels, roomy)
    torch.testing.assert_close(found, (expected, F.pad(layout.pack(gradient), (0, 0, 0, 30))))


def test_forms_of_labels(native):
    logits, device = native.randn(2, 6, 5), native.device
    lengths, counts = torch.tensor([6, 4], device=device), torch.tensor([3, 1], dtype=torch.int32, device=device)
    expected = stock(logits, [[1, 2, 2], [4]], [6, 4])
    for labels, label_lengths in [
        ([[1, 2, 2], [4]], None),
        ([np.array([1, 2, 2]), torch.tensor([4])], None),
        (torch.tensor([[1, -100, 2, 2], [-100, -1, 4, -100]], device=device), None),
        (torch.tensor([[1, 4], [2, 0], [2, 99]], device=device).T, counts),
        (np.array([1, 2, 2, 4], np.uint8), [3, 1]),
        ([1, 2, 2, 4], counts),
    ]:
        torch.testing.assert_close(wk.ctc_loss(logits, labels, lengths, label_lengths, reduction="none"), expected)
    torch.testing.assert_close(wk.ctc_loss(logits[:1], [1, 2, -100, 2], reduction="none"), expected[:1])


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_rows_beside_a_good_one(route, zero_infinity):
    """A repeated label on two frames, a label on no frames, and a label whose logit is -inf."""
    logits = route.randn(4, 5, 4)
    logits[3, :, 2] = -torch.inf
    loss, gradient = loss_and_gradient(logits, [[1, 2], [1, 1], [1], [2]], [5, 2, 0, 5], zero_infinity=zero_infinity)
    torch.testing.assert_close((loss[:1], gradient[:1]), loss_and_gradient(logits[:1], [[1, 2]]))
    assert loss[1:].tolist() == [0 if zero_infinity else math.inf] * 3
    assert not gradient[1, 2:].any() and not gradient[2].any()
    assert not gradient[1:].any() if zero_infinity else gradient[1, :2].isnan().all() and gradient[3].isnan().all()


def test_empty_targets_clips_and_batches(route):
    logits = route.randn(2, 5, 4)
    assert_as_stock(logits, [[], []], [5, 0], blank=2, reduction="mean")
    found = wk.ctc_loss(logits, [[], []], [5, 0], blank=2, reduction="none")
    torch.testing.assert_close(found, F.pad(-logits[0].log_softmax(-1)[:, 2].sum(0, keepdim=True), (0, 1)))
    assert loss_and_gradient(logits[:, :0], [[], [1]])[0].tolist() == [0, math.inf]
    assert loss_and_gradient(logits[:0], [])[0].shape == (0,)


def test_logits_that_span_400_with_one_token_at_minus_infinity(route):
    """PyTorch's own gradient is NaN at -inf, so the reference has a logit there that is as good as impossible."""
    logits, labels = (400 * torch.rand(1, 7, 6) - 200).to(route.device), [[1, 2, 2]]
    logits[..., 4], logits[0, 1, 1], logits[0, 0, 0] = -torch.inf, -torch.inf, -torch.inf
    runs = [
        with_gradients(lambda x: wk.ctc_loss(x, labels, reduction="none"), [logits])
        for _ in range(2 if route.interpreted else 20)
    ]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)
    finite = logits.clamp(min=-1e4)
    same, exact = (with_gradients(lambda x: stock(x, labels, [7]), [x]) for x in (finite, finite.double()))
    for sides in zip(runs[0], same, exact, strict=True):
        assert_parity(*sides)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_broken_logit_is_not_zeroed_and_stays_in_its_clip(route, poison):
    logits = route.randn(2, 5, 4)
    logits[1, 2, 3] = poison
    loss, gradient = loss_and_gradient(logits, [[1], [2]], zero_infinity=True)
    assert loss.isnan().tolist() == [False, True] and gradient[0].isfinite().all() and gradient[1, 2].isnan().all()


def test_an_overflow_reaches_the_scaler(route):
    logits = route.randn(1, 5, 4, dtype=torch.float16).requires_grad_()
    loss = wk.ctc_loss(logits, [[1]])
    for scale in (2.0**24, math.inf, math.nan):
        assert not torch.autograd.grad(scale * loss, logits, retain_graph=True)[0].isfinite().all()


def test_no_gradient_work_without_gradients(triton_route):
    logits = triton_route.randn(1, 5, 4).requires_grad_()
    with torch.no_grad():
        torch.testing.assert_close(wk.ctc_loss(logits, [[1, 3]]), stock(logits, [[1, 3]], [5], reduction="mean"))
    assert [name for name, _ in triton_route.launches] == list(KERNELS[:2])
    assert triton_route.launches[1][1]["cells"] is None


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "waits"), [("cpu", 0), ("cuda", 1)])
def test_synchronisations(native, device, waits):
    logits = native.randn(2, 6, 5)
    arguments = [torch.tensor(values, device=device) for values in ([[1, 2], [3, 4]], [6, 4], [2, 1])]
    loss_and_gradient(logits, *arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loss_and_gradient(logits, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == waits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [[1], [5]]}, "clip 1 has the label 5, which is past the vocabulary of 5"),
        ({"labels": [[], [2]], "blank": 2}, "clip 1 has the label 2, which is the blank"),
        ({"labels": [[1, -100], [1, 2]], "label_lengths": [2, 2]}, "clip 0 has the negative label -100"),
        ({"labels": [[1], [1] * (MAX_LABELS + 1)]}, "clip 1 has 16385 labels, and the limit is 16384"),
        ({"labels": [[1]]}, "a row for each of 2 clips"),
        ({"labels": [1, 2]}, "flat labels need label_lengths"),
        ({"labels": [1, 2, 3], "label_lengths": [1, 1]}, "label_lengths .* do not fit"),
        ({"labels": [[1.5], [2]]}, "labels must be integers"),
        ({"labels": torch.ones(2, 1, dtype=torch.bfloat16)}, "labels must be integers"),
        ({"label_lengths": [1, 2]}, "label_lengths .* do not fit"),
        ({"label_lengths": [1]}, "label_lengths .* do not fit"),
        ({"label_lengths": [1, -1]}, "non-negative"),
        ({"lengths": [6, 7]}, "they count frames"),
        ({"blank": 5}, "the blank is token 5"),
        ({"reduction": "average"}, "reduction must be .* not 'average'"),
    ],
)
def test_errors_name_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        wk.ctc_loss(torch.zeros(2, 6, 5), **{"labels": [[1], [2]]} | arguments)
