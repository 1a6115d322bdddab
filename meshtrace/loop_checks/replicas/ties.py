"""A parameter that had two names, and became two parameters."""

import weakref
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_dynamo, local_part, storage_of
from meshtrace._torch.patching import together
from meshtrace.capture.events import StepStarted
from meshtrace.capture.stream import Observer, Stream

#: A module, and the name of one of its parameters.
_Slot = tuple[weakref.ref[nn.Module], str]


def _held_in(slot: _Slot) -> torch.Tensor | None:
    module = slot[0]()
    return None if module is None else module._parameters.get(slot[1])


class Ties(Observer):
    """It looks when FSDP holds its shards: before a program's step, and at an optimizer's."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        #: By the id of a parameter.
        self._slots: dict[int, _Slot] = {}
        #: The line that tied each pair, and the last one that put something else in each slot.
        self._ties: dict[tuple[_Slot, _Slot], str | None] = {}
        self._replaced_at: dict[_Slot, str | None] = {}

    def installed(self) -> AbstractContextManager[object]:
        return together(
            register_module_parameter_registration_hook(self._registered),
            register_optimizer_step_pre_hook(disable_dynamo(lambda *_: self._look())),
        )

    def on_start(self, event: StepStarted) -> None:
        self._look()

    @disable_dynamo
    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        slot, first = (weakref.ref(module), name), self._slots.get(id(parameter))
        if first is not None and first != slot and _held_in(first) is parameter is not None:
            self._ties[first, slot] = frames.user_line()
            self._replaced_at.pop(first, None)
            self._replaced_at.pop(slot, None)
            return
        self._slots[id(parameter)] = slot
        if name in module._parameters:
            self._replaced_at[slot] = frames.user_line()

    def _look(self) -> None:
        names = self.stream.sites.names
        for pair, tied_at in list(self._ties.items()) if self.stream.in_step else ():
            a, b = map(_held_in, pair)
            modules = (module() for module, _ in pair)
            paths = [None if each is None else names.get(each) for each in modules]
            if a is None or b is None or None in paths:
                continue
            del self._ties[pair]
            is_shared = a is b or storage_of(local_part(a)) == storage_of(local_part(b))
            if is_shared or not (a.requires_grad or b.requires_grad):
                continue
            first, second = (f"{p}.{n}".lstrip(".") for p, (_, n) in zip(paths, pair, strict=True))
            cut_at = next(filter(None, map(self._replaced_at.get, reversed(pair))), None)
            how = (
                f"{cut_at} replaced it" if cut_at else "to_empty or sharding has replaced it since"
            )
            self.stream.report(
                "untied",
                f"{first} and {second} were one parameter, and are now two that train apart\n"
                f"  They were tied at {tied_at}, and {how}.\n"
                "  Tie them again after that. With FSDP, also keep both in one fully_shard call.",
                cut_at or tied_at,
                paths[1],
            )
