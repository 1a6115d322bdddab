"""The warnings ``graph-break`` and ``recompile``."""

import re

from meshtrace._torch.frames import file_of, is_user_file, last_user_line, library_of, outwards
from meshtrace.capture.events import GraphBroke, Recompiled
from meshtrace.capture.sites import clean_name
from meshtrace.capture.stream import Observer

#: A guard's text starts with a compile id and holds object ids, which differ from rank to rank.
_NOISE = re.compile(r"^\S+: |\s*#.*|,? ?\b\d{9,}\b")
#: A model's first block gets an input without a gradient, or one whose collective is pending. That
#: costs one more compile, and is no fault of the user's.
#: From torch 2.16 the first guard to fail may be on which objects a parallel style's hooks share.
_ONCE_IN_EVERY_MODEL = re.compile(
    r"requires_grad mismatch|check_type_id.*AsyncCollectiveTensor"
    r"|^(?=.* is ).*_hooks\[.*__closure__"
)


class CompileWarnings(Observer):
    def on_graph_break(self, event: GraphBroke) -> None:
        source = last_user_line(event.stack)
        files = (*(each.filename for each in event.stack), *map(file_of, outwards()))
        if source is None and any(library_of(file) == "DDP" for file in files):
            return  # Every compiled DDP model has these, in DDP's own forward.
        inner = re.sub(r"^L\['\w+'\]|\._modules", "", event.module_path or "")
        parts = [self.stream.site().module or "", *re.findall(r"\w+", inner)]
        module = clean_name(".".join(parts))
        self.stream.report("graph-break", event.reason, source, module)

    def on_recompile(self, event: Recompiled) -> None:
        reasons = [_NOISE.sub("", reason.split("\n")[0]) for reason in event.reasons]
        if any(map(_ONCE_IN_EVERY_MODEL.search, reasons)):
            return
        reason = next(iter(reasons), "")
        if "__dtensor_spec_" in reason:
            reason = "a DTensor's placements or shape changed"
        name = event.code.co_name if is_user_file(event.code.co_filename) else "a module"
        message = f"{name} was compiled again" + (f": {reason}" if reason else "")
        self.stream.report("recompile", message, self.stream.sites.definition(event.code))
