import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from w2v2_kernels import ops

from ..support.gradients import assert_gradients, mask
from ..support.routes import DTYPES


@DTYPES
@pytest.mark.parametrize(("gelu", "rate"), [(True, 0), (True, 0.25), (False, 0.25)])
@pytest.mark.parametrize("channels", [24, 300])
def test_against_stock_with_the_same_mask(route, dtype, gelu, rate, channels):
    x, dropout = route.randn(70, channels, dtype=dtype, scale=2), ops.Draws(route.device)(rate)
    kept = mask(dropout, *x.shape) if rate else 1

    def stock(x):
        return (F.gelu(x) if gelu else x) * kept / (1 - rate)

    assert_gradients(lambda x: ops.activate(x, gelu=gelu, dropout=dropout), stock, x, dtype=dtype)
    route.assert_ran("_activate")


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 1.0])
def test_the_rate(route, rate):
    ones = torch.ones(400, 512, device=route.device)
    out = ops.activate(ones, dropout=ops.Draws(route.device)(rate))
    assert abs((out == 0).double().mean() - rate) <= 4 * (rate * (1 - rate) / ones.numel()) ** 0.5
    assert rate == 1 or out.max().item() == pytest.approx(1 / (1 - rate))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_are_independent(rate):
    """Of their neighbours, of other sites and of other seeds. The bounds are five standard deviations."""
    draws, size = ops.Draws("cpu", one_seed=True), 2048
    masks = [mask(dropout, size, size) for dropout in (draws(rate), draws(rate), ops.Draws("cpu")(rate))]
    first, site, seed = ((one.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for one in masks)
    down, across = first.roll(1, 0), first.roll(1, 1)
    for other in (site, seed, down, across, first.T.tril(-1), down * across * down.roll(1, 1)):
        assert abs((first * other).mean()) < 5 * (first * other).std() / size
    for lines in (first, first.T):
        assert abs((lines.sum(1) / size**0.5).std() - 1) < 5 / (2 * size) ** 0.5
        pairs = (lines @ lines.T / size**0.5).tril(-1)
        assert abs(pairs.square().sum() / (size * (size - 1) / 2) - 1) < 0.02


def test_draws_follow_the_seed_and_take_nothing_without_dropout():
    before = torch.get_rng_state()
    assert ops.Draws("cpu")(0) is None and torch.get_rng_state().equal(before)
    first, second = ops.Draws("cpu")(0.1), ops.Draws("cpu")(0.1)
    torch.set_rng_state(before)
    assert ops.Draws("cpu")(0.1).seed.equal(first.seed) and not second.seed.equal(first.seed)
    with pytest.raises(ValueError, match=r"from 0 to 1, not 1\.5"):
        ops.Draws("cpu")(1.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_run_draws_the_same(reentrant):
    x, draws = torch.ones(40, 50, requires_grad=True), ops.Draws("cpu")
    draws(0.5)
    out = checkpoint(lambda x: ops.activate(x, dropout=draws(0.5)), x, use_reentrant=reentrant)
    out.sum().backward()
    assert x.grad.equal(out) and 0 < out.count_nonzero() < out.numel()
