import torch
import torch.nn.functional as F
from torch import Tensor


def counts_and_ends(mask: Tensor) -> Tensor:
    """Per row, the number of entries that are set, and the position after the last of them."""
    on = F.pad(mask != 0, (1, 0))
    position = torch.arange(on.shape[1], dtype=torch.int32, device=mask.device)
    return torch.stack([on.count_nonzero(1), (on * position).amax(1)])
