"""The moments of an optimizer as its last update left them, to tell which the script replaces."""

import operator
from collections.abc import Iterator, Mapping
from weakref import ref

import torch
from torch.optim import Optimizer

from meshtrace._torch.dispatch import is_plain, local_part, storage_number

#: A storage, and an offset into it.
Address = tuple[int, int]


class Moments:
    def __init__(self, optimizer: Optimizer, weights: Mapping[str, torch.Tensor]) -> None:
        self._tensors = list(map(ref, _tensors_in(optimizer))) if weights else None
        #: By their addresses: each moment's weight and key, and its storage.
        self._places: dict[Address, tuple[str, str]] = {}
        self._storages: dict[Address, ref[torch.UntypedStorage]] = {}
        for name, weight in weights.items():
            for key, moment in moments_of(optimizer, weight).items():
                if address := address_of(moment):
                    self._places[address] = (name, key)
                    self._storages[address] = ref(local_part(moment).untyped_storage())

    def are_in_place(self, optimizer: Optimizer) -> bool:
        """A moment whose ``data`` is pointed elsewhere shows by the end of its old storage."""
        if self._tensors is None:
            return True
        now = _tensors_in(optimizer)
        return (
            len(now) == len(self._tensors)
            and all(map(operator.is_, now, map(operator.call, self._tensors)))
            and None not in set(map(operator.call, self._storages.values()))
        )

    def weight_at(self, address: Address | None) -> str | None:
        """Return the name of the weight whose moment lies there."""
        is_alive = address in self._storages and self._storages[address]() is not None
        return self._places[address][0] if address and is_alive else None

    def replaced(
        self, optimizer: Optimizer, weights: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor | None]]:
        """Yield a weight's name for each of its moments that is gone, and what has its place."""
        for address, (name, key) in () if self.are_in_place(optimizer) else self._places.items():
            new = moments_of(optimizer, weights[name]).get(key)
            if new is None or address_of(new) != address or not self.weight_at(address):
                yield name, new


def moments_of(optimizer: Optimizer, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    state = own.items() if isinstance(own := optimizer.state.get(weight), dict) else ()
    return {k: v for k, v in state if isinstance(v, torch.Tensor) and v.shape == weight.shape}


def address_of(tensor: torch.Tensor) -> Address | None:
    local = local_part(tensor)
    if not is_plain(local) or local.layout is not torch.strided or local.is_nested:
        return None
    return storage_number(local.untyped_storage()), int(local.storage_offset())


def _tensors_in(optimizer: Optimizer) -> list[torch.Tensor]:
    states = (each for each in optimizer.state.values() if isinstance(each, dict))
    return [each for state in states for each in state.values() if isinstance(each, torch.Tensor)]
