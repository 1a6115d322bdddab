"""Random numbers, which are equal on two ranks if their generators are."""

import random
import zlib

import numpy
import torch

from meshtrace._torch.dispatch import hidden_from_modes


def fingerprint(generator: torch.Generator) -> int:
    """Return a hash of the generator's state."""
    if generator.device.type == "cuda":
        return hash((generator.initial_seed(), generator.get_offset()))
    with hidden_from_modes():
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator.clone_state()))


def host_generators() -> dict[str, int]:
    """Return a hash of the state of each generator that a process has on the host, by its name."""
    _, key, position, *_ = numpy.random.get_state()
    return {
        "torch's generator for the CPU": fingerprint(torch.default_generator),
        "Python's random": hash(random.getstate()[1]),
        "NumPy's generator": zlib.crc32(key, position),  # type: ignore[arg-type]
    }
