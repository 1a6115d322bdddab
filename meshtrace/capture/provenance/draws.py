"""Random numbers, which are equal on two ranks if their generators are."""

import torch

from meshtrace._torch.dispatch import hidden_from_modes


def fingerprint(generator: torch.Generator) -> int:
    """Return a hash of the generator's state."""
    if generator.device.type == "cuda":
        return hash((generator.initial_seed(), generator.get_offset()))
    with hidden_from_modes():
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator.clone_state()))
