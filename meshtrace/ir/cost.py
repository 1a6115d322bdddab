"""The bytes that one rank sends, by the usual ring algorithms (docs/reference/findings.md)."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from meshtrace.errors import require_one_of
from meshtrace.ir.collective import Collective, TensorType, format_group
from meshtrace.ir.modules import module_labels


@cache
def itemsize(dtype: str) -> int:
    """Return an element's bytes, from the width in torch's name for the dtype.

    Narrower types take one.
    """
    width = re.search(r"\d+", dtype)
    return max(1, int(width[0]) // 8) if width else 1


def total_bytes(tensors: Iterable[TensorType]) -> int | None:
    total = 0
    for tensor in tensors:
        if (numel := tensor.numel) is None:
            return None
        total += numel * itemsize(tensor.dtype)
    return total


def bytes_sent(call: Collective, mesh: Mapping[str, int]) -> int | None:
    """Return the bytes that a rank sends, or None if a size depends on data.

    With a root, it is the group's mean.
    """
    if call.kind in ("barrier", "recv"):
        return 0
    size, members = total_bytes(call.inputs), call.group_size(mesh)
    if size is None or call.kind == "send":
        return size
    if call.kind == "all_to_all" and call.position is not None:
        return _uneven_bytes(call, size, call.position)
    if call.kind == "all_gather":
        return size * (members - 1)
    if call.kind == "all_reduce":
        return 2 * size * (members - 1) // members
    if call.kind == "scatter":
        return size * (members - 1) // members**2
    return size * (members - 1) // members


def _uneven_bytes(call: Collective, size: int, position: int) -> int | None:
    """Return all that an all_to_all is given, less the share that stays on this rank."""
    if call.splits is None:
        return size - (total_bytes(call.inputs[position : position + 1]) or 0)
    rows = [count for count in call.splits[0] if count is not None]
    if len(rows) < len(call.splits[0]):
        return None
    return size - size * sum(rows[position : position + 1]) // (sum(rows) or 1)


def format_bytes(count: int, *, signed: bool = False) -> str:
    """
    >>> format_bytes(1536), format_bytes(-(64 << 20), signed=True)
    ('1.5 KiB', '-64 MiB')
    """
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(abs(count).bit_length() - 1, 0) // 10, len(units) - 1)
    number = f"{abs(count) / 1024**power:.1f}".removesuffix(".0")
    sign = "-" if count < 0 else "+" if signed else ""
    return f"{sign}{number} {units[power]}"


class Cost(NamedTuple):
    calls: int
    bytes: int


_KEYS: dict[str, Callable[[Collective], str]] = {
    "axis": format_group,
    "kind": lambda call: call.kind,
    "phase": lambda call: call.phase,
    "module": lambda call: call.module or "",
}


class Costs:
    """The sums of one rank's collectives. A group over two axes is an entry of its own."""

    def __init__(self, calls: Iterable[Collective], mesh: Mapping[str, int]) -> None:
        self._sums = [
            (call, count, bytes_sent(call, mesh)) for call, count in Counter(calls).items()
        ]
        #: Whether some size depends on data, and so is left out.
        self.incomplete = any(size is None for _, _, size in self._sums)
        self.total = self.by().get((), Cost(0, 0))

    def by(self, *keys: str) -> dict[tuple[str, ...], Cost]:
        """Return the costs by any of "axis", "kind", "phase" and "module", the most bytes first."""
        for key in keys:
            require_one_of("way to sum", key, _KEYS)
        sums: dict[tuple[str, ...], Cost] = {}
        labels = self._module_labels() if "module" in keys else {}
        for call, count, size in self._sums:
            values = ((key, _KEYS[key](call)) for key in keys)
            names = tuple(labels[value] if key == "module" else value for key, value in values)
            before = sums.get(names, Cost(0, 0))
            sums[names] = Cost(before.calls + count, before.bytes + count * (size or 0))
        return dict(sorted(sums.items(), key=lambda item: -item[1].bytes))

    def _module_labels(self) -> dict[str, str]:
        return module_labels(
            (call.module or "", (call.signature, count)) for call, count, _ in self._sums
        )


def bytes_by_group(calls: Iterable[Collective], mesh: Mapping[str, int]) -> Counter[str]:
    return Counter({axis: cost.bytes for (axis,), cost in Costs(calls, mesh).by("axis").items()})
