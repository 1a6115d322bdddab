"""Telling from the stack which modules have been entered.

Hooks would be simpler, but Dynamo sees them, and would compile other graphs.
"""

import threading
from types import FrameType

from meshtrace._torch.frames import CALL_MODULE, outwards
from meshtrace.capture.events import ModuleEntered
from meshtrace.capture.stream import Stream


class ModuleCalls(threading.local):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        #: The calls that were under way at the last op. While one is held, none can pass for it.
        self._known: set[FrameType] = set()

    def announce(self) -> None:
        """Send an event for each call that has begun since the last op, the outermost first."""
        calls = [frame for frame in outwards() if CALL_MODULE.runs(frame)]
        known, self._known = self._known, set(calls)
        for frame in reversed(calls):
            if frame not in known:
                module, outermost = frame.f_locals["self"], calls[-1].f_locals["self"]
                name = self._stream.sites.name_of(module, outermost)
                self._stream.emit(ModuleEntered(module, name))
