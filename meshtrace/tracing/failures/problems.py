"""``rank-failed`` and ``rank-timeout``."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import format_ranks, name_ranks
from meshtrace.tracing.failures.failure import Failure

_VERBS = {
    "refused": "failed: ",
    "raised": "raised ",
    "died": "",
    "timed out": "did not finish within ",
}


def what_happened(who: str, failure: Failure) -> list[str]:
    lines = [f"{who} {_VERBS[failure.kind]}{failure.cause}"]
    if failure.explanation:
        lines = [f"{who} failed: {failure.explanation}", f"  {failure.cause}"]
    if failure.detail and failure.kind != "raised":
        lines.append("  It was at:")
    lines += (f"  {line}" for line in failure.detail)
    if failure.advice:
        lines.append(f"  {failure.advice}")
    if (ended := failure.all_waited_for) is not None:
        absent = f"; these ended without joining it: {format_ranks(ended)}" if ended else ""
        lines.append(f"  It waits for a peer, as does every rank that is still running{absent}.")
    return lines


@dataclass(frozen=True, slots=True)
class RanksFailed(Problem):
    #: Empty for the single process that runs the reference of ``verify``.
    ranks: tuple[int, ...]
    failure: Failure
    source: str | None

    @property
    def code(self) -> str:
        return "rank-timeout" if self.failure.kind == "timed out" else "rank-failed"

    def finding(self) -> Finding:
        failure = self.failure
        lines = what_happened(name_ranks(self.ranks) if self.ranks else "the reference", failure)
        if not self.ranks:
            lines.append(
                "  Unless reference= is given, that is this program on a mesh of one rank."
            )
        finding = Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=self.source)
        return msgspec.structs.replace(finding, internals=failure.internals)


def failed_alike(failures: Mapping[int, Failure], fallback_source: str | None) -> list[RanksFailed]:
    """Return one problem for each fault, with the failure of the lowest rank that met it."""
    ranks: dict[Hashable, list[int]] = defaultdict(list)
    for number, failure in sorted(failures.items()):
        ranks[failure.fault].append(number)
    problems = []
    for numbers in ranks.values():
        first = failures[numbers[0]]
        if any(failures[number].cause != first.cause for number in numbers):
            first = replace(first, cause=f"{first.cause} (the figures are rank {numbers[0]}'s)")
        problems.append(RanksFailed(tuple(numbers), first, first.source or fallback_source))
    return problems
