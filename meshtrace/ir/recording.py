"""The first line of a file that ``meshtrace.record`` writes. A journal follows it."""

import msgspec

RECORD_FORMAT = 1


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    rank: int
    program: str
    origin: str
    torch: str
    mesh: dict[str, int]
    mesh_ranks: tuple[int, ...] | None
    #: What the launcher tells all ranks of one run alike, to catch files left by another.
    run: str
