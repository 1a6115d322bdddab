"""The states of random generators: hashes to compare, and copies to go back to."""

import pickle
import random
import zlib
from collections.abc import Callable, Sequence
from functools import partial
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


def generator_of(function: object, args: Sequence[object]) -> Any:
    """Return the generator that a call of one of Python's or NumPy's functions or methods uses."""
    given = args[0] if args and isinstance(args[0], GENERATORS) else numpy.random.mtrand._rand
    return getattr(function, "__self__", None) or given


def state_of(generator: Any) -> tuple[Any, Callable[[Any], object]]:
    """Return the state of one of theirs, and its setter. ``SystemRandom``'s is new each time."""
    if isinstance(generator, random.SystemRandom):
        return generator.getrandbits(64), bool
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator), partial(random.Random.setstate, generator)
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state, partial(setattr, generator.bit_generator, "state")
    return generator.get_state(), generator.set_state


def hash_of(generator: Any) -> int:
    state = state_of(generator)[0]
    if isinstance(generator, random.Random):
        return hash(state if isinstance(state, int) else state[1])
    return zlib.crc32(pickle.dumps(state))
