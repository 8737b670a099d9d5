"""Every kernel, through a whole small model."""

import copy

import pytest
import torch

import w2v2_kernels as wk

from .support.models import KINDS, assert_as_alone, noise, pad, stock_model
from .support.routes import DTYPES

KERNELS = ("_scan_mask", "_first_conv", "_product", "_layer_norm", "_lay_filters", "_convolve", "_attention")


@DTYPES
@pytest.mark.parametrize("kind", KINDS)
def test_each_row_is_as_alone(route, kind, dtype):
    route.require(dtype)
    stock = stock_model(kind, adapter_attn_dim=8 if kind == "layer" else None)
    clips = noise(2000, 5200, 400, 719)
    rows, mask = pad(clips)
    model = wk.apply(copy.deepcopy(stock).to(route.device, dtype))
    with torch.no_grad():
        logits = model(rows.to(route.device), mask.to(route.device)).logits
    route.assert_ran(*KERNELS, *["_patch_moments", "_fold"] * (kind == "group"))
    assert logits.dtype == dtype
    assert_as_alone(logits, stock, clips, dtype=dtype)
