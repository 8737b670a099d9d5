"""The options of beam search. Their defaults and limits are in csrc/search/, and None stands for the default."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import numpy as np

from . import _native


class Weights(TypedDict, total=False):
    """How a language model's scores join the acoustic ones."""

    alpha: float | None
    beta: float | None
    unk_score_offset: float | None
    lm_score_boundary: bool | None


class BeamOptions(Weights, total=False):
    beam_prune_logp: float | None
    token_min_logp: float | None
    hotword_weight: float | None
    prune_history: bool | None
    prune_history_from: int | None
    backend: Literal["cpu", "cuda"] | None
    threads: int | None


def to_native(*layers: Mapping[str, Any]) -> _native.Options:
    """Later layers override earlier ones."""
    options = _native.Options()
    for layer in layers:
        for name, value in layer.items():
            if not isinstance(getattr(options, name, None), int | float):
                raise TypeError(f"beam search has no option {name!r}")
            try:
                if value is not None:
                    setattr(options, name, value.item() if isinstance(value, np.generic) else value)
            except TypeError:
                raise ValueError(f"{name} cannot be {value!r}") from None
    options.check()
    return options
