"""What a rank reports of a comparison. No tensor leaves the ranks."""

import msgspec


class Difference(msgspec.Struct, frozen=True):
    #: Where in the whole tensor this rank is first wrong; None if no element is to blame.
    index: tuple[int, ...] | None
    got: str
    expected: str
    detail: str = ""


class Comparison(msgspec.Struct, frozen=True):
    torch: str
    #: The reference's tensors that this rank has a counterpart of.
    compared: list[str]
    #: The rest of them. A pipeline stage rightly lacks some.
    absent: list[str]
    #: Whether a backward from other output gradients would tell more.
    has_backward: bool
    differences: dict[str, Difference]
