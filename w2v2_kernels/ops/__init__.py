"""The kernels as functions of packed, channels-last tensors.

Each op is a package: the public function checks its arguments and picks a back end, `plain.py` is the specification
and the path for CPUs, `kernels.py` has the Triton code, and `gradients.py` the autograd node with the backward kernels.
"""

from . import operators  # noqa: F401  Importing it registers them.
from .activation import activate
from .attention import RelativeBias, attention
from .ctc_loss import ctc_loss
from .dropout import Draws, Dropout
from .first_conv import ClipAffine, Slab, first_conv, fold_group_norm
from .gate import relative_gate
from .greedy import Runs, greedy
from .layer_norm import Norm, add_layer_norm, layer_norm
from .linear import feed_forward, linear, qkv_linear
from .logits import NonFiniteLogits
from .mask_lengths import mask_lengths
from .positional_conv import positional_conv
from .strided_conv import strided_conv

__all__ = [
    "ClipAffine",
    "Draws",
    "Dropout",
    "NonFiniteLogits",
    "Norm",
    "RelativeBias",
    "Runs",
    "Slab",
    "activate",
    "add_layer_norm",
    "attention",
    "ctc_loss",
    "feed_forward",
    "first_conv",
    "fold_group_norm",
    "greedy",
    "layer_norm",
    "linear",
    "mask_lengths",
    "positional_conv",
    "qkv_linear",
    "relative_gate",
    "strided_conv",
]
