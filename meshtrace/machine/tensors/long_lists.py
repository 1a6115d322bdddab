"""A list of very many indices, in a fifth of the memory that Python's own takes."""

import operator
from array import array
from collections.abc import Iterable
from typing import Any

#: A slice of up to so many items is a true list.
_MAX_LISTED = 1 << 22


class LongList(array):
    """It adds to an array what a script may expect of the result of ``tolist()``."""

    @staticmethod
    def of(int64s: Any) -> "LongList":
        own = LongList("q")
        own.frombytes(memoryview(int64s).cast("B"))
        return own

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        if type(key) is not slice:
            return part
        return part.tolist() if len(part) <= _MAX_LISTED else LongList.of(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, array("q", value) if type(key) is slice else value)

    def __iadd__(self, items: Iterable[int]) -> "LongList":
        self.extend(items)
        return self

    def __add__(self, items: Iterable[int]) -> "LongList":
        return self.copy().__iadd__(items)

    def __radd__(self, items: Iterable[int]) -> "LongList":
        return LongList("q", items).__iadd__(self)

    def __mul__(self, times: int) -> "LongList":
        return self.copy().__imul__(times)

    def __eq__(self, other: Any) -> bool:
        if type(other) is list:
            return len(self) == len(other) and all(map(operator.eq, self, other))
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self, memo: object = None) -> "LongList":
        return LongList.of(self)

    def clear(self) -> None:
        del self[:]

    def sort(self, **options: Any) -> None:
        self[:] = sorted(self, **options)

    __copy__ = __deepcopy__ = copy
    __rmul__ = __mul__
    __hash__ = None
