"""What one rank sends back."""

import msgspec

from meshtrace.ir import Collective, Finding, Graph


class RankTrace(msgspec.Struct, frozen=True, kw_only=True):
    torch: str
    collectives: tuple[Collective, ...]
    graphs: tuple[Graph, ...]
    findings: tuple[Finding, ...]
    #: What ``ranks="auto"`` goes by: the first line that asked for its position, the axes along
    #: which any did, and ranks whose shards have other sizes.
    rank_read: str | None = None
    axes_read: tuple[str, ...] = ()
    uneven_ranks: tuple[int, ...] = ()
