"""The warnings ``graph-break`` and ``recompile``."""

import re
from collections import defaultdict
from types import CodeType

from meshtrace._torch.compiler import recompile_limit
from meshtrace._torch.frames import (
    file_of,
    is_library_line,
    is_user_file,
    last_user_line,
    library_of,
    outwards,
)
from meshtrace.capture.events import GraphBroke, JobStepStarted, Recompiled, Updated
from meshtrace.capture.sites import clean_name
from meshtrace.capture.stream import Observer, Stream

#: A guard's text starts with a compile id and holds object ids, which differ from rank to rank.
_NOISE = re.compile(r"^\S+: |\s*#.*|,? ?\b\d{9,}\b")
#: A model's first block gets an input without a gradient, or one whose collective is pending. That
#: costs one more compile, and is no fault of the user's.
#: From torch 2.16 the first guard to fail may be on which objects a parallel style's hooks share.
_ONCE_IN_EVERY_MODEL = re.compile(
    r"requires_grad mismatch|check_type_id.*AsyncCollectiveTensor"
    r"|^(?=.* is ).*_hooks\[.*__closure__"
)
#: Dynamo makes a changing size dynamic in the second step, so by this one a job has warmed up.
_SETTLED = 3


class CompileWarnings(Observer):
    """A job's first steps compile for new shapes and modes, and that is no fault."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._step = 0
        #: For each function, the step of each recompile and its reason without any numbers.
        self._recompiles: dict[CodeType, list[tuple[int, str]]] = defaultdict(list)

    def on_step(self, event: JobStepStarted) -> None:
        self._step = event.number

    def on_update(self, event: Updated) -> None:
        self._step = event.step + 1  # A model is compiled before its first op starts the step.

    def on_graph_break(self, event: GraphBroke) -> None:
        source = last_user_line(event.stack)
        files = (*(each.filename for each in event.stack), *map(file_of, outwards()))
        if source is None and any(library_of(file) == "DDP" for file in files):
            return  # Every compiled DDP model has these, in DDP's own forward.
        if self.stream.is_job and is_library_line(source):
            return  # It lies in a package, which the user cannot change.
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
        if what := self._how_often(event.code, reason):
            message = f"{name} {what}" + (f": {reason}" if reason else "")
            self.stream.report("recompile", message, self.stream.sites.definition(event.code))

    def _how_often(self, code: CodeType, reason: str) -> str | None:
        """Return the words for a recompile, or None if it is not worth a warning."""
        if not self.stream.is_job:
            return "was compiled again"
        kind = re.sub(r"[\d.]+|'[^']*'$", "", reason)
        (seen := self._recompiles[code]).append((self._step, kind))
        if self._step == _SETTLED and (_SETTLED - 1, kind) in seen and seen.count(seen[-1]) == 1:
            return "is compiled again in every step"
        if len(seen) == recompile_limit():
            return f"was compiled {len(seen)} times, which is torch's limit, and now runs eagerly"
        return None
