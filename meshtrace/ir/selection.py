"""A filtered run of collectives."""

import re
from collections.abc import Iterable, Mapping

from meshtrace.errors import require_one_of
from meshtrace.ir.collective import KINDS, PHASES, Collective
from meshtrace.ir.notation import format_schedule


def module_matcher(pattern: str) -> re.Pattern[str]:
    """Matches the modules that ``pattern`` names, and those below them.

    >>> module_matcher("layers.*").match("layers.3.mlp")[0]
    'layers.3'
    """
    body = "[^.]*".join(map(re.escape, pattern.split("*")))
    return re.compile(body + r"(?=\.|$)" if pattern else "")


class Selection(list[Collective]):
    """A list of collectives that prints them, so that a failed assertion shows what ran."""

    def __init__(self, collectives: Iterable[Collective], mesh: Mapping[str, int]) -> None:
        super().__init__(collectives)
        self.mesh = mesh

    def where(
        self,
        kind: str | None = None,
        axis: str | None = None,
        phase: str | None = None,
        module: str | None = None,
    ) -> "Selection":
        """Filter further. A misspelt filter is an error, since it would match nothing."""
        for what, value, valid in (
            ("kind", kind, KINDS),
            ("mesh axis", axis, self.mesh),
            ("phase", phase, PHASES),
        ):
            if value is not None:
                require_one_of(what, value, valid)
        inside = module_matcher(module or "")
        return Selection(
            (
                call
                for call in self
                if kind in (None, call.kind)
                and phase in (None, call.phase)
                and (axis is None or axis in call.axes)
                and inside.match(call.module or "")
            ),
            self.mesh,
        )

    def __repr__(self) -> str:
        return "\n".join(format_schedule(self, note=lambda calls: calls[0].source or ""))
