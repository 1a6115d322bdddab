"""Random numbers on the device. As on a GPU, they follow from a seed and an offset alone."""

import torch

#: Philox gives four numbers at a time, so an offset is a multiple of this.
_STEP = 4


def advance(generator: torch.Generator) -> None:
    """Move a generator on, as one op that draws from it does."""
    if generator.device.type == "cuda":
        generator.set_offset(generator.get_offset() + _STEP)
    else:
        torch.empty(1, device="cpu").uniform_(generator=generator)


def draw_from(generator: torch.Generator) -> torch.Generator:
    """Return a CPU generator for one op's numbers. They are not those that a GPU would give."""
    if generator.device.type != "cuda":
        return generator
    seed = hash((generator.initial_seed(), generator.get_offset())) % (1 << 63)
    advance(generator)
    return torch.Generator().manual_seed(seed)
