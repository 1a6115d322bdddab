"""The states of a process's default generators: hashes to compare, and copies to go back to."""

import random
import zlib
from typing import Any, NamedTuple

import numpy
import torch

from meshtrace._torch.dispatch import disable_dynamo, hidden_from_modes

#: The kinds of generator that Python and NumPy have.
GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)


class RandomState(NamedTuple):
    pythons: Any
    numpys: Any
    torchs: list[tuple[torch.Generator, torch.Tensor]]

    @staticmethod
    @disable_dynamo
    def now() -> "RandomState":
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        with hidden_from_modes():
            torchs = [(each, each.get_state()) for each in (torch.default_generator, *gpus)]
        return RandomState(random.getstate(), numpy.random.get_state(), torchs)

    @disable_dynamo
    def restore(self) -> None:
        random.setstate(self.pythons)
        numpy.random.set_state(self.numpys)
        with hidden_from_modes():
            for generator, state in self.torchs:
                generator.set_state(state)


def fingerprint(generator: torch.Generator) -> int:
    """Return a hash of the generator's state."""
    if generator.device.type == "cuda":
        return hash((generator.initial_seed(), generator.get_offset()))
    with hidden_from_modes():
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator.clone_state()))


@disable_dynamo
def host_generators() -> dict[str, int]:
    """Return a hash of the state of each generator that a process has on the host, by its name."""
    _, key, position, *_ = numpy.random.get_state()
    return {
        "torch's generator for the CPU": fingerprint(torch.default_generator),
        "Python's random": hash(random.getstate()[1]),
        "NumPy's generator": zlib.crc32(key, position),  # type: ignore[arg-type]
    }
