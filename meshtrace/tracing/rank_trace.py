"""What one rank sends back."""

import msgspec

from meshtrace.ir import Collective, Finding, Graph


class RankTrace(msgspec.Struct, frozen=True, kw_only=True):
    torch: str
    collectives: tuple[Collective, ...]
    graphs: tuple[Graph, ...]
    findings: tuple[Finding, ...]
