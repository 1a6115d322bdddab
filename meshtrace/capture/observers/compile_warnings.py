"""The warnings ``graph-break`` and ``recompile``."""

import re

from meshtrace._torch.frames import is_user_file, last_user_line
from meshtrace.capture.events import GraphBroke, Recompiled
from meshtrace.capture.stream import Observer

#: A guard's text starts with a compile id and holds object ids, which differ from rank to rank.
_NOISE = re.compile(r"^\S+: |\s*#.*|,? ?\b\d{9,}\b")


class CompileWarnings(Observer):
    def on_graph_break(self, event: GraphBroke) -> None:
        self.stream.report("graph-break", event.reason, last_user_line(event.stack))

    def on_recompile(self, event: Recompiled) -> None:
        reason = _NOISE.sub("", next(iter(event.reasons), "").split("\n")[0])
        if "__dtensor_spec_" in reason:
            reason = "a DTensor's placements or shape changed"
        name = event.code.co_name if is_user_file(event.code.co_filename) else "a module"
        message = f"{name} was compiled again" + (f": {reason}" if reason else "")
        self.stream.report("recompile", message, self.stream.sites.definition(event.code))
