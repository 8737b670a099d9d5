import torch.nn.functional as F
from torch import Tensor

from ..dropout import Dropout


def activate(x: Tensor, gelu: bool, dropout: Dropout | None) -> Tensor:
    x = F.gelu(x) if gelu else x
    return dropout(x) if dropout else x
