import pytest
import torch

from w2v2_kernels import ops


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32], ids=str)
def test_lengths(route, dtype):
    lengths = [0, 2049, 70_000]  # The last needs a second pass of every program.
    mask = torch.arange(70_000)[:, None] < torch.tensor(lengths)
    assert ops.mask_lengths(mask.to(route.device, dtype).T) == lengths
    route.assert_ran("_scan_mask")


@pytest.mark.parametrize(("row", "cause"), [([1, 0, 1], "holes"), ([0, 1, 1], "left padding")])
def test_only_right_padding_is_accepted(route, row, cause):
    with pytest.raises(ValueError, match=f"row 1 of the mask has {cause}"):
        ops.mask_lengths(torch.tensor([[1, 1, 0], row], device=route.device))
