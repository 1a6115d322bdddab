"""Finds a job's weights, wherever it keeps them, and lists those that await their first update."""

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch.dispatch import local_part
from meshtrace.capture.provenance.contents import Contents
from meshtrace.capture.sites import Sites
from meshtrace.capture.variables import names_of, variables


class Waiter(NamedTuple):
    weight: torch.Tensor
    module: str = ""
    #: Whether its module holds only a copy of it, as ``Parameter(...).cuda()`` gives.
    is_unlisted: bool = False
    #: For a stray, which only a variable holds: the node of its value after the first update.
    first_value: int | None = None
    owner: "weakref.ref[nn.Module] | None" = None
    #: If it was found after the traced steps: the number of steps by then, and its value's node.
    later: tuple[int, int] | None = None


class Waiting:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.by_name: dict[str, Waiter] = {}
        #: The names of all weights so far, and the number of modules in which they were sought.
        self.names: set[str] = set()
        self.modules = 0
        self._met, self._searched = WeakIdKeyDictionary(), weakref.WeakSet[nn.Module]()
        #: Those that have never asked for a gradient must not be kept alive. Each comes with the
        #: other fields of its ``Waiter``.
        self._frozen: dict[str, tuple[weakref.ref[torch.Tensor], Sequence[Any]]] = {}

    @property
    def ids(self) -> set[int]:
        frozen = (id(weight()) for weight, _ in self._frozen.values())
        return {*frozen, *(id(each.weight) for each in self.by_name.values())}

    @property
    def may_have_strays(self) -> bool:
        return bool(self._met)

    def _add(self, name: str, waiter: Waiter) -> None:
        if name not in self.names:
            self._put(name, waiter)

    def _put(self, name: str, waiter: Waiter) -> None:
        self.names.add(name)
        if waiter.weight.requires_grad:
            self.by_name[name] = waiter
        else:
            self._frozen[name] = (weakref.ref(waiter.weight), waiter[1:])

    def add_thawed(self) -> None:
        for name, (reference, rest) in list(self._frozen.items()):
            if (weight := reference()) is None or weight.requires_grad:
                del self._frozen[name]
                if weight is not None:
                    self.by_name[name] = Waiter(weight, *rest)

    def add_modules(self, sites: Sites, later_step: int | None) -> None:
        """Add the weights of the modules that have been called.

        A later model may have the names of an earlier one, whose weights have been trained.
        """
        for module, path in list(sites.names.items()) if sites.named != self.modules else ():
            for name, weight in module.named_parameters(path, recurse=False):
                waiter = Waiter(weight, path, owner=weakref.ref(module))
                if later_step is None:
                    self._add(name, waiter)
                elif module not in self._searched and name not in self.by_name:
                    later = (later_step, self._contents.value(local_part(weight)))
                    self._put(name, waiter._replace(later=later))
            for name, original in _behind_copies(module, path):
                self._add(name, Waiter(original, path, is_unlisted=True))
            self._searched.add(module)
        self.modules = sites.named

    def add_held(self, idle: Sequence[torch.Tensor]) -> None:
        """Add those of an optimizer's weights that belong to no such module."""
        known = self.ids
        loose = {id(each): each for each in idle if each.requires_grad and id(each) not in known}
        names = names_of(loose.values()) if loose else {}
        for number in (each for each in loose if each in names):
            self._add(names[number], Waiter(loose[number]))

    def add_strays(self, held: Collection[int]) -> None:
        """Add the parameters with a gradient that are in no module and in no optimizer so far.

        One counts only if it is met at two updates, since a script may make one for each batch.
        """
        known = {*held, *self.ids}
        for name, value, owners in variables():
            is_loose = not any(issubclass(type(each), nn.Module) for each in owners)
            is_new = is_loose and id(value) not in known and name not in self.names
            if is_new and type(value) is nn.Parameter and value.grad is not None:
                if value in self._met:
                    self._add(name, Waiter(value, first_value=self._met[value]))
                self._met[value] = self._contents.value(value)

    def drop_discarded(self, held: Collection[int]) -> None:
        """Forget the weights of a module that is gone, such as a copy for one step of MAML."""
        for name, each in list(self.by_name.items()):
            if each.owner and each.owner() is None and id(each.weight) not in held:
                del self.by_name[name]

    def drop_replaced(self, paths: Mapping[nn.Module, str]) -> None:
        """A weight may be updated by putting a new one in its place."""
        modules = {path: module for module, path in paths.items()}
        for name, (weight, path, is_unlisted, *_) in list(self.by_name.items()):
            held = getattr(modules.get(path), name.rpartition(".")[2], weight)
            if held is not weight and not is_unlisted:
                del self.by_name[name]


def _behind_copies(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in vars(module).items():
        node = value.grad_fn if type(value) is torch.Tensor else None
        if node is not None and node.name() == "ToCopyBackward0":
            weight = getattr(node.next_functions[0][0], "variable", None)
            is_listed = any(weight is each for each in module.parameters())
            if isinstance(weight, nn.Parameter) and not is_listed:
                yield f"{path}.{name}".lstrip("."), weight
