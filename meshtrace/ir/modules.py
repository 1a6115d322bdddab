"""Names of modules: matching them, and writing one name for several."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache

#: Up to so many numbers are listed, where a star would say less.
_MAX_LISTED = 4


def module_matcher(pattern: str) -> re.Pattern[str]:
    """Return a regex for the modules that ``pattern`` names, and those below them.

    >>> module_matcher("layers.*").match("layers.3.mlp")[0]
    'layers.3'
    """
    body = "[^.]*".join(map(re.escape, pattern.split("*")))
    return re.compile(body + r"(?=\.|$)" if pattern else "")


@lru_cache(maxsize=1 << 16)
def module_pattern(module: str | None) -> str:
    """Return a name that is the same in every layer.

    A last number within a layer names a part of it.

    >>> module_pattern("layers.3.experts.5.up"), module_pattern("blocks.3.2")
    ('layers.*.experts.*.up', 'blocks.*.2')
    """
    *outer, last = (module or "").split(".")
    starred = ["*" if part.isdecimal() else part for part in outer]
    return ".".join([*starred, "*" if last.isdecimal() and "*" not in starred else last])


def common_module(modules: Iterable[str | None]) -> str:
    """Return one name for several modules, with a star where they differ.

    >>> common_module(["layers.0.up", "layers.1.up"]), common_module(["mlp.1", "mlp.3"])
    ('layers.*.up', 'mlp.{1,3}')
    """
    names = [name.split(".") for name in dict.fromkeys(module or "" for module in modules)]
    columns = [set(parts) for parts in zip(*names, strict=False)]
    return ".".join(_common_part(parts, is_whole_name=len(columns) == 1) for parts in columns)


def enclosing_module(modules: Iterable[str | None]) -> str:
    """Return the innermost module that holds them all.

    >>> enclosing_module(["layers.0.up", "layers.0.down"])
    'layers.0'
    """
    columns = zip(*((module or "").split(".") for module in modules), strict=False)
    return ".".join(parts[0] for parts in itertools.takewhile(lambda c: len(set(c)) == 1, columns))


def _common_part(parts: set[str], *, is_whole_name: bool) -> str:
    if len(parts) == 1:
        return min(parts)
    if len(parts) > _MAX_LISTED or not all(part.isdecimal() and len(part) < 10 for part in parts):
        return "*"
    numbers = sorted(map(int, parts))
    are_layers = numbers[-1] - numbers[0] < len(numbers) and not is_whole_name
    return "*" if are_layers else f"{{{','.join(map(str, numbers))}}}"


def module_labels(contents: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """Return each module's name, with a star for each number whose siblings hold the same things.

    So layers are summed, while the children of a Sequential that do different things stay apart.

    >>> labels = module_labels([("a.0.0", "x"), ("a.0.2", "y"), ("a.1.0", "x"), ("a.1.2", "y")])
    >>> sorted(set(labels.values()))
    ['a.*.0', 'a.*.2']
    """
    held: dict[tuple[str, ...], Counter[Hashable]] = defaultdict(Counter)
    names: dict[str, tuple[str, ...]] = {}
    for name, thing in contents:
        parts = names.setdefault(name, tuple(name.split(".")))
        for depth, part in enumerate(parts, 1):
            if part.isdecimal():
                held[parts[:depth]][parts[depth:], thing] += 1
    kinds = {path: (path[:-1], frozenset(things.items())) for path, things in held.items()}
    alike = Counter(kinds.values())

    def label(parts: tuple[str, ...], depth: int) -> str:
        return "*" if alike[kinds.get(parts[:depth])] > 1 else parts[depth - 1]  # type: ignore[index]

    return {
        name: ".".join(label(parts, depth) for depth in range(1, len(parts) + 1))
        for name, parts in names.items()
    }
