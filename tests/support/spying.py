"""Proof that the packed layers ran."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from w2v2_kernels.integrations import layers


@contextmanager
def packed_runs():
    """A list that gets `layer.training` at each run of a packed layer, a checkpoint's second run included."""
    runs = []

    def spy(step):
        def counted(layer, *args, **kwargs):
            runs.append(layer.training)
            return step(layer, *args, **kwargs)

        return counted

    with ExitStack() as stack:
        for name in ("pre_norm_layer", "post_norm_layer"):
            stack.enter_context(mock.patch.object(layers, name, spy(getattr(layers, name))))
        yield runs
