"""Registering a function with `torch.library`, so that a compiler takes it as one opaque operator.

Eager calls go straight to the function, since the dispatcher costs more than a launch. The operator's backward pass is
a second operator, which runs the function again under autograd. So it has the eager backward kernels on every back end,
and a compiled graph saves nothing but the inputs.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..packing import NAMESPACE


def operator(fake: Callable, *, reads_lengths: bool = False) -> Callable[[Callable], Callable]:
    """Register the decorated function, whose first argument is a tensor, as `w2v2_kernels::<its name>`.

    The operator takes a last argument, autocast's dtype or None, because compiled graphs run with autocast off.

    Args:
        fake: Takes the function's arguments, and gives empty results of the right shapes and dtypes.
        reads_lengths: The function waits for the GPU, so a CUDA graph cannot hold it.
    """

    def register(function: Callable) -> Callable:
        parameters, _, results = torch.library.infer_schema(function, mutates_args=()).partition(") -> ")
        parameters = f"{parameters[1:]}, ScalarType? autocast"
        name = f"{NAMESPACE}::{function.__name__.lstrip('_')}"
        options: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,) * reads_lengths}

        def run(*arguments: Any) -> Any:
            with _autocast(arguments):
                found = function(*arguments[:-1])
            owned = _owned(tree_leaves(found), arguments)
            return owned[0] if isinstance(found, Tensor) else tuple(owned)

        def run_fake(*arguments: Any) -> Any:
            with _autocast(arguments):
                return fake(*arguments[:-1])

        def differentiate(d_results: list[Tensor], wanted: list[int], *arguments: Any) -> list[Tensor]:
            return _owned(_gradients(function, d_results, wanted, arguments), (d_results, arguments))

        forward = torch.library.custom_op(name, run, schema=f"({parameters}) -> {results}", **options)
        schema = f"(Tensor[] d_results, int[] wanted, {parameters}) -> Tensor[]"
        backward = torch.library.custom_op(f"{name}_backward", differentiate, schema=schema, **options)
        forward.register_fake(run_fake)
        backward.register_fake(_fake_gradients)
        forward.register_autograd(lambda ctx, *d_results: _backward(backward, ctx, d_results), setup_context=_save)
        return function

    return register


def _autocast(arguments: Sequence[Any]) -> AbstractContextManager:
    kind, dtype = "cuda" if arguments[0].is_cuda else "cpu", arguments[-1]
    return torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)


def _owned(results: Sequence[Tensor], arguments: Any) -> list[Tensor]:
    """Compilers count on results that are dense, and that share memory with nothing."""
    taken = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)}
    owned = []
    for result in results:
        if result.untyped_storage().data_ptr() in taken or result.storage_offset() or not result.is_contiguous():
            result = result.clone(memory_format=torch.contiguous_format)
        taken.add(result.untyped_storage().data_ptr())
        owned.append(result.detach())
    return owned


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    leaves, ctx.tree = tree_flatten(inputs)
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
    ctx.wanted = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _backward(backward: Callable, ctx: Any, d_results: Sequence[Tensor]) -> tuple:
    leaves = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    arguments = tree_unflatten(leaves, ctx.tree)
    found = dict(zip(ctx.wanted, backward(list(d_results), ctx.wanted, *arguments), strict=True))
    gradients = tree_unflatten([found.get(at) for at in range(len(leaves))], ctx.tree)
    # A list of numbers is one argument to autograd, and a list of tensors is several.
    return tuple(one if _holds_tensors(given) else None for one, given in zip(gradients, arguments, strict=True))


def _holds_tensors(argument: Any) -> bool:
    return all(isinstance(leaf, Tensor) for leaf in tree_leaves(argument))


def _gradients(function: Callable, d_results: list[Tensor], wanted: list[int], arguments: tuple) -> Sequence[Tensor]:
    """Those of the `wanted` among the leaves of `arguments`."""
    leaves, tree = tree_flatten(arguments[:-1])
    # The dispatcher turns autograd off inside an operator, and this turns it on again.
    with torch.inference_mode(False):
        leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        inputs = [leaves[at].requires_grad_() for at in wanted]
        with _autocast(arguments):
            results = tree_leaves(function(*tree_unflatten(leaves, tree)))
        pairs = [pair for pair in zip(results, d_results, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [torch.zeros_like(leaf) for leaf in inputs]
        results, d_results = map(list, zip(*pairs, strict=True))
        return torch.autograd.grad(results, inputs, d_results, materialize_grads=True)


def _fake_gradients(d_results: list[Tensor], wanted: list[int], *arguments: Any) -> list[Tensor]:
    leaves = tree_leaves(arguments)
    return [leaves[at].new_empty(leaves[at].shape) for at in wanted]
