"""The options of torch's caching allocator, as ``PYTORCH_ALLOC_CONF`` gives them."""

import math
import re
from typing import NamedTuple

_MIB = 1 << 20
_OPTION = re.compile(r"(\w+)\s*:\s*(\[[^\]]*\]|[^,\s]*)")
_NUMBERS = {
    "max_split_size_mb": ("max_split", _MIB),
    "max_non_split_rounding_mb": ("max_rounding", _MIB),
    "large_segment_size_mb": ("large_segment", _MIB),
    "roundup_power2_divisions": ("divisions", 1),
}


class Options(NamedTuple):
    is_expandable: bool = False
    max_split: float = math.inf
    max_rounding: int = 20 * _MIB
    large_segment: int = 20 * _MIB
    divisions: int = 1
    #: Those that the estimate does not follow, as they were written.
    ignored: tuple[str, ...] = ()


def options_in(text: str) -> Options:
    """
    >>> options = options_in("max_split_size_mb:64, backend:cudaMallocAsync")
    >>> options.max_split >> 20, options.ignored
    (64, ('backend:cudaMallocAsync',))
    """
    options = Options()
    for name, value in dict(_OPTION.findall(text)).items():
        if name == "expandable_segments":
            options = options._replace(is_expandable=value == "True")
        elif name in _NUMBERS and re.fullmatch(r"[1-9][0-9]{0,8}", value):
            field, unit = _NUMBERS[name]
            options = options._replace(**{field: int(value) * unit})  # type: ignore[arg-type]
        elif (name, value) != ("backend", "native"):
            options = options._replace(ignored=(*options.ignored, f"{name}:{value}"))
    return options
