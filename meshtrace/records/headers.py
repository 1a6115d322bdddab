"""The first line of a file that ``meshtrace.record`` writes. A journal follows it."""

import msgspec

RECORD_FORMAT = 1
#: The folder, within the one that was given, for each attempt of a job but its first.
RESTART_FOLDER = "restart-{}"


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
    #: The keys of ``mesh`` in their order, which a tool that sorts keys would lose.
    axes: tuple[str, ...] | None = None
    golden_format: int = 1
