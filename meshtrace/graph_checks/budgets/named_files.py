"""Whether the files that rules name exist. A rule about a misspelt one would never apply."""

import difflib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from meshtrace.graph_checks.budgets.code_places import CodePlaces
from meshtrace.graph_checks.budgets.problems import NoSuchPlace, SearchCutShort
from meshtrace.ir import Trace
from meshtrace.ir.rules import Rule

#: The search gives up after so many files, as in a folder of images.
_MAX_FILES = 500_000
#: The packages of the environment that ran are among the folders to search, and others' are not.
_SKIPPED = re.compile(r"__pycache__|node_modules|\.git|.*\.dist-info|(site|dist)-packages")


class Project(NamedTuple):
    folder: Path
    #: The import names of its dependencies, of which this machine may lack some.
    packages: Collection[str] = ()

    def holds(self, path: str) -> bool:
        return path.startswith(f"{self.folder}/") and "-packages/" not in path


def check_named_files(
    rules: Iterable[str], trace: Trace, places: Iterable[CodePlaces], project: Project
) -> Iterator[NoSuchPlace | SearchCutShort]:
    """Yield a problem for each rule whose file or line is in no place that code can come from.

    Without ``places`` the ranks ran elsewhere, and the files here say nothing about theirs.
    """
    if not (places := list(places)):
        return
    files = _Files(
        [str(project.folder), os.getcwd(), *(path for each in places for path in each.folders)],
        [path for each in places for path in each.files],
    )
    calls = (call for schedule in trace.schedules for call in schedule.collectives)
    sources = {each.source for each in calls} | {each.source for each in trace.findings}
    for text in dict.fromkeys(rules):
        rule = Rule.parse(text)
        if rule.file is None or any(map(rule.is_at, sources)):
            continue
        package = rule.file.partition("/")[0]
        if package.lower() in project.packages and not any(files.straight_at(package)):
            continue
        named = filter(rule.names_file, itertools.chain(files.straight_at(rule.file), files))
        if (first := next(named, None)) is None:
            if files.is_complete:
                nearest = _nearest(rule.file, files.listed, project)
                yield NoSuchPlace(text, rule.file, None, nearest, trace.source)
            else:
                yield SearchCutShort(text, _MAX_FILES, trace.source)
        elif rule.line and not 0 < int(rule.line) <= _lines_in(first):
            # Among the installed packages, a common name such as model.py has any line.
            others = filter(project.holds, named) if project.holds(first) else named
            longest = max(map(_lines_in, (first, *others)))
            if not 0 < int(rule.line) <= longest:
                yield NoSuchPlace(text, rule.file, longest, None, trace.source)


class _Files:
    """The files that were imported, and those in folders, which are walked only on demand."""

    def __init__(self, folders: Sequence[str], imported: Sequence[str]) -> None:
        self._folders, self._imported = list(dict.fromkeys(folders)), imported

    def straight_at(self, name: str) -> Iterator[str]:
        paths = (os.path.normpath(os.path.join(folder, name)) for folder in self._folders)
        return _below(filter(os.path.exists, paths))

    @cached_property
    def _walked(self) -> list[str]:
        return list(itertools.islice(_below(self._folders), _MAX_FILES))

    @cached_property
    def listed(self) -> list[str]:
        return list(dict.fromkeys([*self._walked, *self._imported]))

    @property
    def is_complete(self) -> bool:
        return len(self._walked) < _MAX_FILES

    def __iter__(self) -> Iterator[str]:
        yield from self.listed


def _below(paths: Iterable[str]) -> Iterator[str]:
    visited = set()
    for path in paths:
        if os.path.isfile(path):
            yield path
        for folder, inner, names in os.walk(path, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                inner.clear()
                continue
            visited.add(real)
            inner[:] = sorted(name for name in inner if not _SKIPPED.fullmatch(name))
            yield from (os.path.join(folder, name) for name in sorted(names))


def _lines_in(path: str) -> int:
    try:
        return len(Path(path).read_bytes().splitlines()) if os.path.isfile(path) else 0
    except OSError:
        return 0


def _nearest(wanted: str, paths: Sequence[str], project: Project) -> str | None:
    """Return the most alike end of a path. The project's own files come first."""
    depth, sources = wanted.strip("/").count("/") + 1, [p for p in paths if p.endswith(".py")]
    own = list(filter(project.holds, sources))
    for candidates, cutoff in ((own, 0.8), (sources, 0.85), (own, 0.6)):
        if not wanted.endswith(".py"):
            candidates = [*candidates, *(f"{os.path.dirname(each)}/" for each in candidates)]
        ends = {_end(path, n) for path in candidates for n in range(max(depth - 1, 1), depth + 2)}
        if near := difflib.get_close_matches(wanted, sorted(ends), 1, cutoff):
            return near[0]
    return None


def _end(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth - path.endswith("/") :])
