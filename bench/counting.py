"""Running GPU code with no GPU, and noting what it would ask of one.

The meta device stands for the GPU. Nothing is computed there, but masks, lengths and labels keep a shadow on the host,
so that code which reads them back goes the way that it really would.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from w2v2_kernels.integrations import graphs
from w2v2_kernels.ops import backend
from w2v2_kernels.ops.launch import Kernel
from w2v2_kernels.ops.mask_lengths.plain import counts_and_ends

H100 = backend.Gpu(0, 90, 132)
DEVICE = torch.device("meta")
aten = torch.ops.aten
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_"}
_NOT_READ = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
_SIZED_BY_VALUES = {"masked_select", "nonzero"}


class Event(NamedTuple):
    """`kind` is "triton", "other", or "wait" for a copy to the host."""

    kind: str
    name: str
    bytes: int


def extent(operands):
    """The bytes of the tensors on the device, each once. What a view repeats counts once too."""
    tensors = (getattr(one, "base", one) for one in tree_leaves(operands))
    total = 0
    for tensor in {id(one): one for one in tensors if isinstance(one, Tensor) and one.is_meta}.values():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        total += min(tensor.numel(), max(span, 0)) * tensor.element_size()
    return total


class Ledger(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self._shadows = [], {}

    def during(self, run):
        """The events of one call."""
        first = len(self.events)
        run()
        return self.events[first:]

    def launch(self, kernel, grid, arguments):
        if all(grid):
            self.events.append(Event("triton", kernel.name, extent(arguments)))
        if kernel.name == "_scan_mask":
            with _disable_current_modes():
                self._shadow(arguments["out"])[:, 0] = counts_and_ends(self._shadow(arguments["mask"])).T

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        inputs = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor) and one.is_meta]
        target = kwargs.get("device")
        if not inputs and target != DEVICE:
            return func(*args, **kwargs)
        with self:
            if name == "index" or (name.startswith("index_put") and args[2].numel() > 1):
                args = args[0], [axis for index in args[1] for axis in _positions(index)], *args[2:]
            # Inference mode hands over whole what autograd would have taken apart.
            if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
                return out
        if func.is_view or name in _FREE:
            return func(*args, **kwargs)

        def on_host():
            shadows, options = tree_map_only(Tensor, self._shadow, (args, kwargs))
            return func(*shadows, **options | ({"device": "cpu"} if target else {}))

        if name == "_local_scalar_dense" or target == torch.device("cpu"):
            self.events.append(Event("wait", name, extent(inputs)))
            return on_host()
        if name in _SIZED_BY_VALUES:
            self.events.append(Event("wait", name, 0))
            out = on_host().to(DEVICE)
        else:
            out = torch.empty_like(args[1]) if name == "_ctc_loss_backward" else func(*args, **kwargs)
        known = all(one.untyped_storage() in self._shadows for one in inputs) or name in _NOT_READ
        if known and isinstance(out, Tensor) and not out.is_floating_point():
            self._shadow(out).copy_(on_host())
        self.events.append(Event("other", name, extent((() if name in _NOT_READ else inputs, out))))
        return out

    def _shadow(self, tensor):
        """What no one has written is zero."""
        if not tensor.is_meta:
            return tensor
        storage = tensor.untyped_storage()
        if storage not in self._shadows:
            self._shadows[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._shadows[storage], *view)


def _positions(index):
    """CUDA indexes by a mask's positions, and has to wait to know how many there are."""
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]


@contextmanager
def pretending():
    """A ledger, while the meta device behaves as an H100 does."""
    ledger, tensor, linear, layer_norm, conv1d = Ledger(), torch.tensor, F.linear, F.layer_norm, F.conv1d

    class Recorder:
        """A replay is one launch for the host, and moves all the bytes of what was captured."""

        __init__ = take_turn = close = lambda *_: None

        def record(self, run):
            run()
            replay = Event("other", "graph", sum(event.bytes for event in ledger.during(run)))
            return lambda: ledger.events.append(replay)

    replacements = [
        (backend, "probe", lambda device: H100 if device == DEVICE else "the tensors are on the host"),
        (Kernel, "__call__", lambda kernel, gpu, grid, **arguments: ledger.launch(kernel, grid, arguments)),
        (graphs, "Recorder", Recorder),
        (Tensor, "is_cuda", property(lambda one: one.is_meta)),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch, "tensor", lambda *values, device=None, **options: tensor(*values, **options).to(device)),
        # What PyTorch decides by the device's type, before any operation is dispatched.
        (F, "linear", _autocast(linear)),
        (F, "conv1d", _autocast(conv1d)),
        (F, "layer_norm", _autocast(layer_norm, torch.float32)),
        (F, "scaled_dot_product_attention", _autocast(_fused_attention)),
        (F, "dropout", lambda x, p, training, *_: torch.native_dropout(x, p, True)[0] if p and training else x),
        (F, "ctc_loss", _ctc_loss),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield stack.enter_context(ledger)


@contextmanager
def autocast(dtype):
    """For the meta device, which has none. The backward pass has to be inside too."""
    with (
        patch("torch.is_autocast_enabled", lambda kind="cuda": kind != "cpu"),
        patch("torch.get_autocast_dtype", lambda kind: dtype),
        patch("torch.autocast", lambda *_, **__: nullcontext()),
    ):
        yield


def _autocast(function, dtype=None):
    def cast(tensor):
        wanted = tensor.is_floating_point() and backend.autocast_dtype(tensor)
        return tensor.to(dtype or wanted) if wanted else tensor

    return lambda *args, **kwargs: function(*tree_map_only(Tensor, cast, args), **kwargs)


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_empty(()), query.new_empty(()))
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True, dropout_p, scale=scale)[0]


def _ctc_loss(log_probs, targets, lengths, label_lengths, blank=0, **_):
    """Its sum, which leaves out a few small operations of a mean."""
    return aten._ctc_loss(log_probs, targets, lengths.tolist(), label_lengths.tolist(), blank)[0].sum()
