"""The bytes that one rank sends, by the usual ring algorithms (docs/tracing.md)."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache

from meshtrace.ir.collective import Collective, TensorType
from meshtrace.ir.notation import format_group


@cache
def itemsize(dtype: str) -> int:
    """Bytes an element, from the width in torch's name for the dtype; narrow types take one."""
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
    """None if a size depends on data. Rooted collectives give the mean over the group."""
    if call.kind in ("barrier", "recv"):
        return 0
    size, members = total_bytes(call.inputs), call.group_size(mesh)
    if size is None or call.kind == "send":
        return size
    if call.kind == "all_gather":
        return size * (members - 1)
    if call.kind == "all_reduce":
        return 2 * size * (members - 1) // members
    if call.kind == "scatter":
        return size * (members - 1) // members**2
    return size * (members - 1) // members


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


def bytes_by_group(calls: Iterable[Collective], mesh: Mapping[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for call, count in Counter(calls).items():
        totals[format_group(call)] += count * (bytes_sent(call, mesh) or 0)
    return totals
