"""Settings for the modules, for users who have no `transformers.Wav2Vec2Config` to pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, approximate="tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
    "selu": nn.SELU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


@dataclass(frozen=True)
class Config:
    """The fields of `Wav2Vec2Config` that the modules read. The defaults are the base model's."""

    conv_dim: Sequence[int] = (512,) * 7
    conv_kernel: Sequence[int] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: Sequence[int] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: str = "group"
    feat_extract_activation: str = "gelu"
    hidden_size: int = 768
    num_conv_pos_embeddings: int = 128
    num_conv_pos_embedding_groups: int = 16


def activation(config: Config) -> nn.Module:
    if config.feat_extract_activation not in _ACTIVATIONS:
        raise ValueError(f"the activation must be one of {list(_ACTIVATIONS)}, not {config.feat_extract_activation!r}")
    return _ACTIVATIONS[config.feat_extract_activation]()
