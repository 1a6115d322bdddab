"""What a made-up value carries along, within a rank and in its payloads. It needs no torch."""

from typing import Literal, NamedTuple


class Origin(NamedTuple):
    """Where a made-up value came in."""

    #: ``choice`` is an index that was spread evenly, ``finite`` a test for NaN or infinity, and
    #: ``peers`` a result to which ranks that are not traced would have added.
    kind: Literal["value", "choice", "finite", "sign", "peers"]
    source: str | None
