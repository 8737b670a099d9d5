"""The ops in `torch.ops`, and `torch.compile` over `wk.ops`, `wk.nn` and a swapped model."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import w2v2_kernels as wk
from w2v2_kernels import ops

from .support import routes
from .support.models import assert_as_alone, call, config, noise, pad, perturb, stock_model, swapped
from .support.spying import packed_runs

LENGTHS = [7, 0, 12]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def samples(device):
    """Arguments for every operator, without the last one, which is autocast's."""

    def randn(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    layout = wk.Layout(LENGTHS, device, capacity=wk.Capacity(21, 4))
    dropout = ops.Draws(device)(0.2)
    norm, x = (randn(32), randn(32), 1e-5), randn(21, 32)
    audio, frames = wk.Audio.from_packed(randn(100), [60, 40]), wk.Layout([2, 1], device)
    convs = [randn(16, 1, 10), randn(16, 16, 3)], [], [5, 2], [randn(16)], [randn(16)], [1e-5], True
    heads = [randn(21, 2, 16) for _ in "qkv"]
    return {
        "activate": (x, True, *dropout),
        "linear": (x, randn(16, 32), randn(16), True),
        "layer_norm": (x, randn(21, 32), None, *norm, *dropout, True),
        "add_layer_norm": (x, randn(21, 32), None, *norm, 0.0, None, 0),
        "attention": (*heads, *layout.tables(), 0.25, *dropout, randn(2, 9), randn(21, 2)),
        "relative_gate": (x, randn(8, 16), randn(8), randn(2)),
        "positional_conv": (x, randn(32, 16, 8), True, randn(32), randn(8), True, *layout.tables()),
        "strided_conv": (x, randn(16, 3, 32), None, 2, True),
        "fold_group_norm": (audio.samples, audio.table, randn(32, 1, 10), 5, *norm),
        "first_conv": (
            *(audio.samples, randn(32, 1, 10), [0, 17, 4, 1], None, 5, *norm, True),
            *(audio.table, *frames.tables(), frames.frames),
        ),
        "feature_encoder": (randn(2, 90), torch.tensor([90, 45]), *convs),
        "ctc_loss": (randn(2, 9, 5), torch.tensor([9, 6]), "none", torch.tensor([[1, 2], [3, -100]]), None, 0, False),
    }


NAMES = list(samples("cpu"))


def operator(name):
    assert wk.nn  # It registers the feature encoder.
    return getattr(torch.ops.w2v2_kernels, name).default


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name, native):
    torch.library.opcheck(operator(name), (*samples(native.device)[name], None))


@pytest.mark.parametrize("name", NAMES)
def test_fakes_have_the_kernels_dtypes_under_autocast(name, route):
    arguments = *samples(route.device)[name], torch.float16
    torch.library.opcheck(operator(name), arguments, test_utils=("test_schema", "test_faketensor"))
    assert bool(route.launches) == route.triton


def test_opcheck_of_the_operators_on_lengths(native):
    torch.library.opcheck(operator("layout"), (torch.tensor([300, 5]), None, 305, 2, native.device))
    torch.library.opcheck(operator("mask_lengths"), (pad(noise(3, 9))[1].to(native.device),))


def test_every_operator_is_checked():
    operator("layout")
    registered = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if "w2v2_kernels::" in name}
    assert registered == {"layout", "mask_lengths", *NAMES, *(f"{name}_backward" for name in NAMES)}


class Modules(torch.nn.Module):
    """All of `wk.nn`, as a user would join them."""

    def __init__(self, kind):
        super().__init__()
        self.features = wk.nn.FeatureEncoder(config(kind, conv_dim=(16,) * 6 + (32,)))
        self.positions = wk.nn.PositionalConv(config(kind))
        self.attention = wk.nn.Attention(32, 2)
        perturb(self)

    def forward(self, rows, lengths=None):
        x = self.features(rows, lengths).transpose(1, 2)
        frames = None if lengths is None else self.features.count_frames(lengths)
        mask = None if lengths is None else torch.arange(x.shape[1], device=x.device) < frames[:, None]
        return self.attention(x + self.positions(x, frames), attention_mask=mask)[0]


class Packed(torch.nn.Module):
    """A layer and a loss from `wk.ops`, with the layout made inside."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(32)
        self.weights = torch.nn.ParameterList(torch.randn(32, 32) / 6 for _ in range(5))

    def forward(self, rows, lengths, labels, seed):
        layout, dropout = wk.Layout.of_rows(rows, lengths), ops.Dropout(0.2, seed, 1)
        x = layout.pack(rows)
        heads = [part.unflatten(1, (2, 16)) for part in ops.qkv_linear(x, list(self.weights)[:3], [None] * 3)]
        update = ops.attention(*heads, layout, dropout=dropout).flatten(1)
        x, normed = ops.add_layer_norm(x, self.norm, update, dropout=dropout)
        x = x + ops.feed_forward(normed, list(self.weights)[3:], [None] * 2, dropout=dropout)
        return layout.unpack(x, rows.shape[1]), wk.ctc_loss(x, labels, layout)


def assert_compiles(module, batches, backend, training):
    """As one graph, which serves every shape and gives the eager results and gradients."""
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)

    def run(side, first, *others):
        first = first.detach().requires_grad_(training)
        with torch.set_grad_enabled(training):
            results = side(first, *others)
        if not training:
            return results
        loss = sum(one.sin().sum() for one in results) if isinstance(results, tuple) else results.sin().sum()
        return results, torch.autograd.grad(loss, [first, *module.parameters()])

    counts = []
    for batch in batches:
        torch.testing.assert_close(run(compiled, *batch), run(module, *batch), rtol=1e-4, atol=1e-4)
        counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[-1]


def audio_batches(device, masked):
    for lengths in ([4100, 1300, 2500], [900, 7000], [50_000, 3000, 800, 500, 9000]):
        rows, mask = pad(noise(*lengths), fill=torch.nan if masked else "noise")
        yield (rows.to(device), mask.sum(1).to(device))[: 1 + masked]


def frame_batches(device):
    for lengths in ([9, 4, 6], [5, 140], [20, 30, 7, 8, 11]):
        rows, labels = torch.randn(len(lengths), max(lengths), 32), torch.arange(1, 5).repeat(len(lengths), 1)
        seed = torch.randint(1000, (2,), dtype=torch.int32)
        yield rows.to(device), torch.tensor(lengths), labels, seed.to(device)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "masked", "backend", "training"),
    [
        ("group", True, "aot_eager", False),
        slow("group", False, "aot_eager", True),
        slow("layer", True, "inductor", True),
    ],
)
def test_modules_compile_whole(kind, masked, backend, training, native):
    assert_compiles(Modules(kind).to(native.device), audio_batches(native.device, masked), backend, training)


@pytest.mark.parametrize(("backend", "training"), [("aot_eager", True), slow("inductor", False)])
def test_ops_compile_whole(backend, training, native):
    assert_compiles(Packed().to(native.device), frame_batches(native.device), backend, training)


@pytest.mark.slow
@pytest.mark.parametrize("triton_route", routes.NAMES[1:2], indirect=True)
def test_a_compiled_graph_runs_the_kernels_both_ways(triton_route):
    module, batch = Modules("layer").to(triton_route.device), next(audio_batches(triton_route.device, True))
    out = torch.compile(module, backend="aot_eager", fullgraph=True)(*batch)
    triton_route.assert_ran("_first_conv", "_convolve", "_attention")
    out.sum().backward()
    triton_route.assert_ran("_layer_norm_backward", "_correlate")


def test_compiled_modules_still_check_their_input(native):
    compiled = torch.compile(Modules("group").attention.to(native.device), backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match="left padding"):
        compiled(native.randn(1, 3, 32), attention_mask=torch.tensor([[0, 1, 1]], device=native.device))


@pytest.mark.slow
def test_modules_export_as_standard_operators():
    module, (first, second, _) = Modules("group").eval(), audio_batches("cpu", True)
    program = torch.export.export(module, first, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    assert "w2v2_kernels." not in str([node.target for node in program.graph.nodes])
    torch.testing.assert_close(program.module()(*second), module(*second))


def test_a_swapped_model_is_not_compiled_again_for_new_lengths(native):
    class Pooled(torch.nn.Module):
        def __init__(self, encoder):
            super().__init__()
            self.encoder = encoder

        def forward(self, rows, attention_mask=None):
            return (self.encoder(2 * rows, attention_mask)[0].tanh(),)

    stock, counter = Pooled(stock_model().wav2vec2), CompileCounterWithBackend("aot_eager")
    compiled, counts = torch.compile(swapped(stock, native), backend=counter), []
    for lengths in ([2000, 900], [3100, 1000, 700], [5000, 4000], [800, 9000, 700, 2000]):
        clips = noise(*lengths)
        with packed_runs() as runs:
            assert_as_alone(call(compiled, clips)[0], stock, clips)
        counts.append(counter.frame_count)
        assert len(runs) == 2
    # As for any function, the code around the model is compiled for the first shape, and then once for all shapes.
    assert 0 < counts[1] == counts[3]
