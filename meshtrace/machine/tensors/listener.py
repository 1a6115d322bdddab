"""What the rank is told of checkpoints."""

import torch


class Listener:
    """Hears of the blanks that are saved and loaded."""

    def saving(self, tensor: torch.Tensor, *, is_for_a_file: bool) -> int | None:
        """Return a tag for the tensor to carry, or None."""
        return None

    def loaded(self, tensor: torch.Tensor, tag: int) -> None:
        """Get a tensor that has a tag."""
