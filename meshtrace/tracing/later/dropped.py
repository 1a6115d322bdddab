"""Frees a model that the script has dropped, before the next one takes its place.

A replayed model lies in a cycle of references, where a real one may be freed at once. So the
collector is run when the script begins to make another model, and when it first calls one.
"""

import gc
from contextlib import AbstractContextManager

from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.patching import together
from meshtrace.capture import events
from meshtrace.capture.steps import Steps

#: A collection is slow. After so many chances in a row, only ever rarer ones are taken.
_EAGER_CHANCES = 8
#: A script that trains for so many steps without a new module does not make one in each.
_QUIET_STEPS = 4


class DroppedModels:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._sites = steps, steps.stream.sites
        self._named = self._chances = 0
        #: The step and the forward of the last chance. All parts of a new model share one.
        self._last = (0, 0)

    def watching(self) -> AbstractContextManager[object]:
        self._named, free = self._sites.named, disable_dynamo(lambda *_: self._free())
        return together(
            register_module_parameter_registration_hook(free),
            register_module_module_registration_hook(free),
        )

    def see_op(self) -> None:
        if self._named != self._sites.named:
            self._named = self._sites.named
            self._free()

    def _free(self) -> None:
        if self._last == (now := (self._steps.current, self._steps.forwards)):
            return
        self._chances = 1 if now[0] - self._last[0] >= _QUIET_STEPS else self._chances + 1
        self._last = now
        if self._chances <= _EAGER_CHANCES or self._chances.bit_count() == 1:
            gc.collect()
        self._steps.stream.emit(events.AnotherModel())
