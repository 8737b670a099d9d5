import pytest
import torch
import torch.nn.functional as F

from w2v2_kernels import ops

from ..support.gradients import PRECISIONS, assert_gradients
from ..support.models import assert_op
from ..support.routes import DTYPES


def stock(x, weight, bias, constant):
    """test_attention_bias.py compares with WavLM's own module, which does not show its gate."""
    outputs = F.linear(x.unflatten(1, (constant.numel(), -1)), weight, bias)
    a, b = outputs.unflatten(2, (2, 4)).sum(3).sigmoid().unbind(2)
    gate = a * (b * constant.flatten() - 1) + 2
    return gate.to(torch.promote_types(gate.dtype, torch.float32))


def operands(route, frames, heads, head, dtype=torch.float32):
    shapes = {(frames, heads * head): 1, (8, head): 0.5 * head**-0.5, (8,): 0.5, (1, heads, 1, 1): 1}
    return [route.randn(*shape, dtype=dtype, scale=scale) for shape, scale in shapes.items()]


@DTYPES
@pytest.mark.parametrize(("frames", "head"), [(65, 64), (33, 80), (1, 5)])
def test_the_gate_is_one_launch(route, dtype, frames, head):
    inputs = operands(route, frames, 3, head, dtype)
    found = ops.relative_gate(*inputs)
    assert found.dtype == torch.float32 and len(route.launches) == route.triton
    assert_op(found, stock, *inputs, dtype=dtype)


@PRECISIONS
def test_gradients(route, dtype, autocast):
    route.require(dtype)
    if route.triton:
        route.pretend(80, multiprocessors=1)  # So that a program takes several blocks.
    inputs = operands(route, 70, 3, 120, torch.float32 if autocast else dtype)
    assert_gradients(ops.relative_gate, stock, *inputs, dtype=dtype, autocast=autocast)
    route.assert_ran("_relative_gate", "_relative_gate_backward")


def test_half_precision_input_with_float32_parameters(route):
    x, *parameters = operands(route, 9, 2, 16)
    assert_gradients(ops.relative_gate, stock, x.half(), *parameters, dtype=torch.float16, autocast=True)


@pytest.mark.parametrize("trained", [0, 3], ids=["x", "constant"])
def test_one_strided_operand_alone_is_trained(route, trained):
    inputs = [torch.stack([one, one], -1)[..., 0] for one in operands(route, 9, 2, 16)]

    def of_one(gate):
        return lambda x: gate(*(x if at == trained else one.to(x.dtype) for at, one in enumerate(inputs))).T

    assert_gradients(of_one(ops.relative_gate), of_one(stock), inputs[trained], dtype=torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_saturation_is_finite_and_nan_stays_in_its_head(route):
    x, *parameters = operands(route, 4, 2, 5)
    x[0] *= 1e4
    x[2, 5] = torch.nan
    assert ops.relative_gate(x, *parameters).isfinite().logical_not().nonzero().tolist() == [[2, 1]]


def test_no_frames(route):
    assert ops.relative_gate(*operands(route, 0, 2, 16)).shape == (0, 2)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 32), (2, 16), 8, 2], r"weight must be \[8, head_size\]"),
        ([(5, 32), (8, 16), 2, 2], "bias must have shape"),
        ([(5, 32), (8, 16), 8, 3], r"x must be \[frames, 3 \* 16\]"),
    ],
)
def test_operands_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        ops.relative_gate(*map(torch.ones, shapes))
