"""What one rank sends back."""

import msgspec

from meshtrace.ir import Collective, Finding, Graph


class RankTrace(msgspec.Struct, frozen=True, kw_only=True):
    torch: str
    collectives: tuple[Collective, ...]
    graphs: tuple[Graph, ...]
    findings: tuple[Finding, ...]
    modules: tuple[str, ...]
    #: What ``ranks="auto"`` goes by: the first line that asked for its position, the axes along
    #: which any did, and ranks whose shards have other sizes or that are in groups of their own.
    rank_read: str | None = None
    axes_read: tuple[str, ...] = ()
    other_ranks: tuple[int, ...] = ()
