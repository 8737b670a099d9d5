import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.wavlm.modeling_wavlm import WavLMAttention

from w2v2_kernels import Layout, ops
from w2v2_kernels.ops.attention import plain, products
from w2v2_kernels.packing import Capacity

from ..support.gradients import assert_gradients, mask, with_gradients
from ..support.models import assert_op, assert_parity
from ..support.routes import DTYPES
from .test_attention import KERNELS


def ours(layout, dropout=None):
    return lambda q, k, v, *bias: ops.attention(q, k, v, layout, dropout=dropout, bias=ops.RelativeBias(*bias))


def stock(layout, dropout=None):
    """Each clip with its whole bias as a mask, then zeros for spare rows. SDPA takes no dropout mask."""

    def run(query, key, value, table, gate):
        (frames, heads, head), reach = query.shape, table.shape[1] // 2
        kept = mask(dropout, frames * heads, max(layout.keys)).view(frames, heads, -1) if dropout else query
        out = []
        for keys, *clip in zip(layout.keys, *map(layout.split, (query, key, value, gate, kept)), strict=True):
            q, k, v, g, m = (one.transpose(0, 1) for one in clip)
            at = torch.arange(q.shape[1], device=q.device)
            bias = (g[..., None] * table[:, (at[:keys] - at[:, None]).clamp(-reach, reach) + reach]).to(q.dtype)
            if dropout or not keys:
                weights = (q @ k[:, :keys].mT * head**-0.5 + bias).softmax(-1)
                out.append(weights * m[..., :keys] * (dropout.gain if dropout else 1) @ v[:, :keys])
            else:
                out.append(F.scaled_dot_product_attention(q[None], k[None, :, :keys], v[None, :, :keys], bias[None])[0])
        return layout.join([one.transpose(0, 1) for one in out])

    return run


def operands(route, frames, heads=1, head=16, reach=5, dtype=torch.float32):
    table = route.randn(heads, 2 * reach + 1, dtype=dtype)
    gate = 1.5 + route.randn(frames, heads, dtype=dtype, scale=0.3)
    return [*route.randn(frames, 3, heads, head, dtype=dtype).unbind(1), table, gate]


@DTYPES
@pytest.mark.parametrize("reach", [7, 800])
def test_each_clip_has_its_own_offsets(route, dtype, reach):
    layout = Layout([1, 129, 0, 63], route.device)
    inputs = operands(route, layout.frames, 2, 64, reach, dtype)
    assert_op(ours(layout)(*inputs), stock(layout), *inputs, dtype=dtype)
    route.assert_ran("_attention")


@pytest.mark.parametrize(
    ("frames", "reach"),
    [(450, 3), (130, 258), (130, 257)],
    ids=["tiles past the margin", "the least reach with no margin", "the most with one"],
)
def test_clips_and_tables_of_any_size(route, frames, reach):
    layout, inputs = Layout([frames], route.device), operands(route, frames, reach=reach, dtype=torch.float16)
    assert_op(ours(layout)(*inputs), stock(layout), *inputs, dtype=torch.float16)


@DTYPES
@pytest.mark.parametrize(
    ("head", "lengths", "reach"), [(64, [1, 70, 0], 20), (80, [17], 1), (120, [17], 16), (13, [3, 32], 200)]
)
def test_gradients(route, dtype, head, lengths, reach):
    layout = Layout(lengths, route.device)
    assert_gradients(ours(layout), stock(layout), *operands(route, layout.frames, 1, head, reach, dtype), dtype=dtype)
    route.assert_ran(*KERNELS)


@pytest.mark.slow
@DTYPES
@pytest.mark.parametrize("capability", [80, 90])
def test_gradients_of_tiles_far_beyond_the_reach(triton_route, dtype, capability):
    triton_route.pretend(capability, 6)
    layout = Layout([390 if dtype != torch.float32 else 140], triton_route.device)
    inputs = operands(triton_route, layout.frames, reach=40, dtype=dtype)
    assert_gradients(ours(layout), stock(layout), *inputs, dtype=dtype)


@DTYPES
def test_dropout_against_stock_with_the_same_mask(route, dtype):
    settings = Layout([5, 33], route.device), ops.Draws(route.device)(0.25)
    assert_gradients(ours(*settings), stock(*settings), *operands(route, 38, 2, dtype=dtype), dtype=dtype)
    route.assert_ran(*KERNELS)


def test_rows_that_are_not_keys_and_spare_rows_add_no_gradient(route):
    layout = Layout([40, 9], route.device, keys=[5, 0], capacity=Capacity(60, 4))
    query, key, value, _, gate = inputs = operands(route, 60, dtype=torch.float16)
    query[49:] = gate[49:] = key[5:] = value[5:] = torch.nan
    assert_gradients(ours(layout), stock(layout), *inputs, dtype=torch.float16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_in_its_clip(route):
    run, inputs = ours(Layout([10] * 3, route.device)), operands(route, 30, head=80, dtype=torch.float16)
    clean = with_gradients(run, inputs)
    for packed in (*inputs[:3], inputs[4]):
        packed[10:20] = torch.nan
    found = with_gradients(run, inputs)
    del clean[4], found[4]  # All clips share the table.
    for one, other in zip(found, clean, strict=True):
        assert one[:10].equal(other[:10]) and one[20:].equal(other[20:])


@DTYPES
def test_scores_as_large_as_the_real_checkpoint_has(route, dtype):
    layout, inputs = Layout([40], route.device), operands(route, 40, head=64, dtype=dtype)
    inputs[0][..., 0], inputs[1][..., 0] = 400, -400
    assert_gradients(ours(layout), stock(layout), *inputs, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_large_entry_does_not_magnify_rounding_in_the_gates_gradient(route, dtype):
    layout, inputs = Layout([30], route.device), operands(route, 30, dtype=dtype)
    inputs[3][:, [0, -1]] = 30
    assert_gradients(ours(layout), stock(layout), *inputs, dtype=dtype)


@pytest.mark.parametrize("trained", [0, 2, 3, 4], ids=["query", "value", "table", "gate"])
def test_one_operand_alone_is_trained(route, trained):
    layout, inputs = Layout([20], route.device), operands(route, 20)

    def of_one(attend):
        return lambda x: attend(*(x if at == trained else one.to(x.dtype) for at, one in enumerate(inputs)))

    assert_gradients(of_one(ours(layout)), of_one(stock(layout)), inputs[trained], dtype=torch.float32)
    assert len(route.launches) == route.triton * (3 if trained == 2 else 2)
    if route.triton:
        written = [route.launches[1][1][name] is not None for name in ("d_table", "d_gate")]
        assert written == [trained == 3, trained == 4]


@pytest.mark.parametrize("reach", [5, 200])
def test_a_strided_bias_in_other_dtypes(route, reach):
    layout, qkv = Layout([20], route.device), operands(route, 20, 2, dtype=torch.float16)[:3]
    table, gate = route.randn(2 * reach + 1, 2).T, route.randn(2, 20).double().T
    assert_gradients(ours(layout), stock(layout), *qkv, table, gate, dtype=torch.float16)
    route.assert_ran(*KERNELS)


def test_with_the_gate_it_is_wavlms_attention(route):
    module = WavLMAttention(32, 2, num_buckets=16, max_distance=20).to(route.device)
    torch.nn.init.normal_(module.gru_rel_pos_const)
    # The keys' bias has no gradient but rounding.
    parameters = [parameter for name, parameter in module.named_parameters() if name != "k_proj.bias"]
    buckets = module._relative_positions_bucket(torch.arange(-20, 21)).to(route.device)
    x, layout = route.randn(50, 32), Layout([50], route.device)

    def rebuilt(x):
        qkv = (layer(x).view(50, 2, 16) for layer in (module.q_proj, module.k_proj, module.v_proj))
        gate = ops.relative_gate(x, *module.gru_rel_pos_linear.parameters(), module.gru_rel_pos_const)
        return module.out_proj(ours(layout)(*qkv, module.rel_attn_embed(buckets).T, gate).flatten(1))

    def results(function, x):
        out = function(x)
        return out, *torch.autograd.grad(out.square().sum(), parameters)

    found, same = results(rebuilt, x), results(lambda x: module(x[None])[0][0], x)
    exact = results(lambda x: module.double()(x[None])[0][0], x.double())
    for triple in zip(found, same, exact, strict=True):
        assert_parity(*triple)
    route.assert_ran(*KERNELS, "_relative_gate", "_relative_gate_backward")


@pytest.mark.parametrize("scores", [100, 1000], ids=["some queries", "some heads"])
@pytest.mark.parametrize("rate", [0, 0.25])
def test_the_plain_form_in_pieces(monkeypatch, scores, rate):
    monkeypatch.setattr(plain, "SCORES", scores)
    settings = Layout([21, 4], "cpu", keys=[19, 4]), ops.Draws(torch.device("cpu"))(rate)
    inputs = [one.double() for one in (*torch.randn(3, 25, 3, 8), torch.randn(3, 11), torch.randn(25, 3))]
    torch.testing.assert_close(ours(*settings)(*inputs), stock(*settings)(*inputs))
    torch.testing.assert_close(with_gradients(ours(*settings), inputs), with_gradients(stock(*settings), inputs))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN")
def test_the_plain_form_on_onednn(monkeypatch):
    monkeypatch.setattr(products, "LEAST_WORK", 1)
    calls, apply = [], products._OneDnn.apply
    monkeypatch.setattr(products._OneDnn, "apply", lambda *operands: calls.append(1) or apply(*operands))
    layout = Layout([40, 1, 33], "cpu", keys=[37, 1, 33])
    inputs = *torch.randn(74, 3, 2, 16).unbind(1), torch.randn(2, 11), torch.randn(74, 2)
    assert_gradients(ours(layout), stock(layout), *inputs, dtype=torch.float32)
    assert calls


def test_the_plain_form_holds_no_square_of_a_long_clip():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            out = function(*arguments, **keywords or {})
            sizes.extend([out.untyped_storage().nbytes()] if isinstance(out, torch.Tensor) else [])
            return out

    with Sizes():
        ours(Layout([3000], "cpu"))(*torch.randn(3, 3000, 2, 8), torch.randn(2, 1601), torch.randn(3000, 2))
    assert max(sizes) <= 4 * plain.SCORES < 3000**2


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func(route):
    layout, (*qkv, table, _) = Layout([9, 3], route.device), operands(route, 12, 2)
    gates = route.randn(2, 12, 2)

    def per_gate(attend):
        slopes = torch.func.grad(lambda *bias: attend(*qkv, *bias).square().sum(), (0, 1))
        return torch.func.vmap(slopes, (None, 0))(table, gates)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = per_gate(stock(layout))
    torch.testing.assert_close(per_gate(ours(layout)), expected)
    assert not route.launches


@pytest.mark.parametrize(
    ("table", "gate", "message"),
    [
        (torch.ones(2, 4), torch.ones(5, 2), r"table must be \[2, 2 \* reach \+ 1\]"),
        (torch.ones(2, 1), torch.ones(5, 2), "a reach of 1 or more"),
        (torch.ones(3, 3), torch.ones(5, 2), r"not \(3, 3\)"),
        (torch.ones(2, 3), torch.ones(2, 5), r"gate must be \[5, 2\]"),
        (torch.ones(2, 3).long(), torch.ones(5, 2), "floating-point"),
    ],
)
def test_a_bias_that_does_not_fit_is_refused(table, gate, message):
    with pytest.raises(ValueError, match=message):
        ours(Layout([5], "cpu"))(*torch.ones(3, 5, 2, 16), table, gate)
