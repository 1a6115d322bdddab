"""Reads what a step starts with: its batch, its random state, and the script's counters."""

import re
from collections.abc import Iterator, Mapping

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import hidden_from_modes
from meshtrace._torch.generators import fingerprint, host_generators
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.tracing.later.leaving import iterators_in, places_here

_COUNTER = re.compile(r"(?i)step|iter|epoch|update|^it$")
_MAX_ROWS, _MAX_MEMBERS = 256, 64


def generators() -> dict[str, int]:
    states = host_generators()
    if torch.cuda.is_initialized():
        own = torch.cuda.default_generators[torch.cuda.current_device()]
        states["torch's generator for the GPU"] = fingerprint(own)
    return states


def rows_of(tensor: torch.Tensor) -> frozenset[int]:
    with hidden_from_modes():
        rows = tensor[:_MAX_ROWS].unbind() if tensor.dim() else ()
    return frozenset(filter(None, map(digest_of_values, rows)))


def has_own_loops() -> bool:
    return all(frames.is_own_file(frames.file_of(e)) for e in places_here() if iterators_in(e))


def counters() -> dict[str, int]:
    """Return the integers of the user's running functions whose names speak of steps."""
    own = [each for each in frames.outwards() if frames.is_own_file(frames.file_of(each))]
    return dict(each for frame in own for each in _counters_in(frames.variables_of(frame)))


def _counters_in(variables: Mapping[str, object]) -> Iterator[tuple[str, int]]:
    for name, value in variables.items():
        if type(value) is int and _COUNTER.search(name):
            yield name, value
        elif name == "self" or "state" in name:
            members = value if type(value) is dict else getattr(value, "__dict__", {})
            for key, member in members.items() if len(members) <= _MAX_MEMBERS else ():
                if type(member) is int and _COUNTER.search(str(key)):
                    yield f"{name}.{key}", member
