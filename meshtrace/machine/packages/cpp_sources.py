"""What the functions of a C++ extension return, as far as their source plainly shows it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BINDING = re.compile(r'\.def\(\s*"(\w+)"\s*,\s*(?:torch::wrap_pybind_function\()?\s*&?([\w:]+)')
_LIBRARY = re.compile(r"TORCH_LIBRARY(?:_FRAGMENT)?\(\s*(\w+)\s*,[^{]*\{")
_SCHEMA = re.compile(r'\.def\(\s*((?:"[^"]*"\s*)+)[,)]')
_LIKE = re.compile(
    r"(?:\w+::)(?:empty|zeros|ones)_like\(\s*(\w+)\s*\)|(\w+)\.(?:clone|contiguous)\(\)"
)
_MOST_CALLS = 8


class Function(NamedTuple):
    parameters: list[str]
    #: The positions of the parameters that are not ``const``.
    writable: list[int]
    #: The positions of the parameters that its results are shaped like: one, or a list of them.
    #: It is () for a function that returns nothing, and None if it is not known.
    results: int | list[int] | tuple[()] | None


class Sources:
    def __init__(self, text: str) -> None:
        self._text = _COMMENT.sub("", text)

    def functions(self) -> dict[str, Function]:
        """Return the functions that pybind11 makes known to Python."""
        bound = _BINDING.findall(self._text)
        return {name: self.function(own.rpartition(":")[2]) for name, own in bound}

    def schemas(self) -> Iterator[tuple[str, str]]:
        """Yield the namespace and the schema of each op that the sources define."""
        for library in _LIBRARY.finditer(self._text):
            for strings in _SCHEMA.findall(self._block(library.end())):
                if "->" in (schema := "".join(re.findall(r'"([^"]*)"', strings))):
                    yield library[1], schema

    def _block(self, start: int) -> str:
        """Return the text from here to the brace that closes the one before it."""
        depth = 1
        for brace in re.compile(r"[{}]").finditer(self._text, start):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                return self._text[start : brace.start()]
        return ""

    def function(self, name: str, calls_left: int = _MOST_CALLS) -> Function:
        found = re.search(rf"([\w>&]+)\s+{name}\s*\(([^(){{}};]*)\)\s*\{{", self._text)
        if not found or not calls_left:
            return Function([], [], None)
        declared = [each.partition("=")[0] for each in re.split(r",(?![^<]*>)", found[2])]
        parameters = [words[-1] for each in declared if (words := re.findall(r"\w+", each))]
        writable = [n for n, each in enumerate(declared) if not re.search(r"\bconst\b", each)]
        if found[1] == "void":
            return Function(parameters, writable, ())
        body = self._block(found.end())
        returned = {each.strip() for each in re.findall(r"\breturn\b([^;]+);", body)}
        results = None
        if len(returned) == 1:
            results = self._shaped_like(returned.pop(), body, parameters, calls_left)
        return Function(parameters, writable, results)

    def _shaped_like(
        self, value: str, body: str, parameters: list[str], calls_left: int
    ) -> int | list[int] | None:
        def position(each: str) -> int | None:
            found = self._shaped_like(each.strip(), body, parameters, calls_left - 1)
            return found if isinstance(found, int) else None

        if not calls_left:
            return None
        if several := re.fullmatch(r"\{(.*)\}|std::make_tuple\((.*)\)", value, re.DOTALL):
            positions = [position(each) for each in (several[1] or several[2] or "").split(",")]
            return None if None in positions else [each or 0 for each in positions]
        if like := _LIKE.fullmatch(value):
            name = like[1] or like[2]
            return parameters.index(name) if name in parameters else position(name)
        if call := re.fullmatch(r"(\w+)\(([^()]*)\)", value):
            inner, given = self.function(call[1], calls_left - 1).results, call[2].split(",")
            wanted = [inner] if isinstance(inner, int) else inner or []
            if not wanted or max(wanted) >= len(given):
                return None
            passed = ", ".join(given[n] for n in wanted)
            passed = passed.strip() if isinstance(inner, int) else f"{{{passed}}}"
            return self._shaped_like(passed, body, parameters, calls_left - 1)
        assigned = re.findall(rf"\b{re.escape(value)}\s*=(?!=)([^;]+);", body)
        if len(assigned) == 1:
            return self._shaped_like(assigned[0].strip(), body, parameters, calls_left - 1)
        return parameters.index(value) if value in parameters and not assigned else None
