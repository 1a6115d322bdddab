"""State that a script keeps in a list or a dict, with a tensor for each weight, as an EMA does."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshtrace._torch.dispatch import local_part, storage_of
from meshtrace.loop_checks.resume.facts import Label

_MAX_ITEMS = 10_000


class Shadows:
    def __init__(
        self,
        weights: Collection[torch.Tensor],
        others: Collection[torch.Tensor],
        variables: Collection[tuple[str, Any]],
    ) -> None:
        """Search the script's ``variables``. A view of one of the ``others`` does not count."""
        shapes, taken = {each.shape for each in weights}, set(map(_storage, others))
        self._containers: list[Any] = []
        #: By the id of a container, and a key in it.
        self.labels: dict[tuple[int, str], Label] = {}
        for name, items in variables if len(weights) > 1 else ():
            held = {
                key: tensor
                for key, tensor in _tensors_in(items)
                if tensor.shape in shapes and _storage(tensor) not in taken
            }
            if len(held) >= len(weights) and {each.shape for each in held.values()} == shapes:
                self._containers.append(items)
                taken.update(map(_storage, held.values()))
                self.labels |= {(id(items), key): Label("shadow", f"{name}[{key}]") for key in held}

    def slots(self) -> Iterator[tuple[tuple[int, str], torch.Tensor]]:
        for items in self._containers:
            slots = (((id(items), key), tensor) for key, tensor in _tensors_in(items))
            yield from (each for each in slots if each[0] in self.labels)


def _storage(tensor: torch.Tensor) -> object:
    local = local_part(tensor)
    return storage_of(local) if local.layout is torch.strided else None


def _tensors_in(items: Any) -> Iterator[tuple[str, torch.Tensor]]:
    listed = enumerate(items if type(items) is list else ())
    pairs = dict.items(items) if issubclass(type(items), dict) else listed
    for key, each in itertools.islice(pairs, _MAX_ITEMS):
        if type(each) in (torch.Tensor, DTensor) and type(key) in (str, int) and not each.is_nested:
            yield repr(key), each
