"""What an optimizer holds."""

from collections.abc import Iterator

import torch
from torch.optim import Optimizer


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Yield the weights of all its groups. One whose ``__init__`` has not run has none."""
    return (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])
