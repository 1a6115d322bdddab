"""What flight-recorder dumps say about a job, and what is wrong with the dumps themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from meshtrace.errors import FormatError
from meshtrace.ir import Finding
from meshtrace.ir.collective import format_group, format_payload
from meshtrace.ir.finding import Problem
from meshtrace.ir.notation import format_origin
from meshtrace.ir.words import name_ranks, plural
from meshtrace.records.flight.calls import Sighting
from meshtrace.records.flight.waits import Reason

#: Each row reads one dump again.
MAX_ROWS = 12


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int
    reason: Reason
    #: The call that it stands at, and the last one that it issued.
    standing: Sighting | None
    last: Sighting | None


@dataclass(frozen=True, slots=True)
class Wait:
    ranks: Sequence[int]
    absent: Sequence[int]
    #: That of the first of the ranks. The others stand at calls like it, in so many groups.
    at: Sighting
    groups: int


_REASONS = {
    "idle": "is in no call: it stopped in its own code, or left the others' path",
    "stale": "lists calls as unfinished that its peers have completed: its GPU stopped answering",
    "silent": "left no dump that can be read, and all other members have come",
    "behind": "has issued the call that all wait in, and has got no further than anyone",
    "circle": "waits in turn for ranks that wait for it",
}
_MAX_PAYLOAD = 60


def _call(seen: Sighting, before: str, after: str = "") -> list[str]:
    call, group = seen.call, seen.group
    if call and seen.is_in_trace:
        over = format_group(call)
    else:
        over = f"group {group.name}" + f" ({group.description})" * (
            group.description not in ("", "undefined")
        )
    number = f" (call {seen.number})" * (call is None or call.peer is None)
    payload = format_payload(call) if call else ""
    payload = f"  {payload}" * (0 < len(payload) <= _MAX_PAYLOAD)
    lines = [f"{before}{call.kind if call else seen.name}{number} over {over}{after}{payload}"]
    when = ""
    if call and seen.is_in_trace:
        when = {None: call.phase, 0: "set-up"}.get(seen.step, f"step {seen.step} {call.phase}")
    where = ", ".join(filter(None, (when, format_origin([call]) if call else "")))
    margin = " " * (len(before) - len(before.lstrip()) + 2)
    return lines + [margin + where] * bool(where)


def _culprit(culprit: Culprit) -> list[str]:
    lines = [f"  rank {culprit.rank} {_REASONS[culprit.reason]}"]
    if culprit.standing:
        lines += _call(culprit.standing, "    first unfinished: ")
    if culprit.last and culprit.last != culprit.standing:
        lines += _call(culprit.last, "    last issued: ")
    elif not culprit.last and culprit.reason == "idle":
        lines.append("    all that it issued has finished; its dump lists unfinished calls only")
    return lines


def _wait(wait: Wait) -> list[str]:
    verb = "waits" if len(wait.ranks) == 1 else "wait"
    whom = f" for {name_ranks(wait.absent)}" if wait.absent else ""
    more = f" and {plural(wait.groups - 1, 'more group')}" * (wait.groups > 1)
    return _call(wait.at, f"    {name_ranks(wait.ranks)} {verb}{whom} in ", more)


@dataclass(frozen=True, slots=True)
class Hung(Problem):
    culprits: Mapping[int, Reason]
    waiting: Sequence[int]
    #: Both end after ``MAX_ROWS``.
    shown: Sequence[Culprit]
    chain: Sequence[Wait]
    is_gloo: bool
    is_nccl2: bool

    @property
    def code(self) -> str:
        return "deadlock" if "circle" in self.culprits.values() else "rank-timeout"

    def finding(self) -> Finding:
        culprits, waiting = list(self.culprits), self.waiting
        is_circle = "circle" in self.culprits.values()
        if not culprits:
            lines = [
                f"{name_ranks(waiting)} all wait in one call, and the dumps show no culprit",
                "  Every member has issued it. Look at the network and the GPUs.",
            ]
        elif waiting:
            verb = "waits" if len(waiting) == 1 else "wait"
            lines = [f"{plural(len(waiting), 'rank')} {verb} for {name_ranks(culprits)}"]
        else:
            lines = [
                f"{name_ranks(culprits)} " + ("wait for each other" if is_circle else "stopped")
            ]
        if silent := [rank for rank, reason in self.culprits.items() if reason == "silent"]:
            lines.append(f"  {name_ranks(silent)} {_REASONS['silent']}")
            lines.append("    Unless its machine's files were not copied, it crashed or stalled.")
        lines += (line for each in self.shown for line in _culprit(each))
        if more := len(culprits) - len(silent) - len(self.shown):
            lines.append(f"  and {plural(more, 'more culprit')}")
        lines += ["  The chain of waits:"] * bool(self.chain)
        lines += (line for each in self.chain for line in _wait(each))
        if rest := sorted(set(waiting).difference(*(each.ranks for each in self.chain))):
            lines.append(f"    and behind those, {name_ranks(rest)}")
        if self.is_gloo and "idle" in self.culprits.values():
            lines.append("  gloo's dumps may lack sends and receives, so a culprit may be in one.")
        if self.is_nccl2 and len(culprits) > 1:
            lines.append("  These dumps show no batch as unfinished, so a culprit may be in one.")
        first = next((each.at.call for each in self.chain if each.at.call), None)
        finding = Finding.of(
            self.code,
            "\n".join(lines),
            ranks=[*culprits, *waiting],
            source=first.source if first else None,
        )
        return msgspec.structs.replace(
            finding, culprits=tuple(culprits), module=first.module if first else None
        )


@dataclass(frozen=True, slots=True)
class CallsDiffer(Problem):
    culprits: Sequence[int]
    sides: Sequence[tuple[Sequence[int], Sighting]]

    code = "rank-mismatch"

    def finding(self) -> Finding:
        first = self.sides[0][1]
        is_tie = len(self.culprits) == sum(len(ranks) for ranks, _ in self.sides)
        who = "ranks differ" if is_tie else f"{name_ranks(self.culprits)} left the others' path"
        lines = [f"{who} at call {first.number} of group {first.group.name}"]
        for ranks, seen in self.sides:
            lines += _call(seen, f"  {name_ranks(ranks)}: ")
        finding = Finding.of(
            self.code,
            "\n".join(lines),
            ranks={*self.culprits, *(rank for ranks, _ in self.sides for rank in ranks)},
            source=first.call.source if first.call else None,
        )
        return msgspec.structs.replace(finding, culprits=tuple(self.culprits))


@dataclass(frozen=True, slots=True)
class DumpsLacking(Problem):
    missing: Sequence[int]
    damaged: Mapping[int, FormatError]
    folder: Path

    code = "rank-failed"

    def finding(self) -> Finding:
        missing, damaged = self.missing, list(self.damaged)
        parts = [f"{name_ranks(missing)} left no dump in {self.folder}"] * bool(missing)
        parts += [f"{name_ranks(damaged)} left a dump that cannot be read"] * bool(damaged)
        lines = [
            ", and ".join(parts),
            *(f"  {each}" for each in list(self.damaged.values())[:MAX_ROWS]),
        ]
        return Finding.of(self.code, "\n".join(lines), ranks=[*missing, *damaged])


@dataclass(frozen=True, slots=True)
class DumpsWrapped(Problem):
    ranks: Sequence[int]
    #: The most calls that one of them has lost.
    dropped: int

    code = "dump-wrapped"

    def finding(self) -> Finding:
        message = (
            f"the recorder wrapped round on {name_ranks(self.ranks)}, and lost up to "
            f"{plural(self.dropped, 'early call')}\n"
            "  A mismatch among those cannot be seen. TORCH_FR_BUFFER_SIZE says how many are kept."
        )
        return Finding.of(self.code, message, ranks=self.ranks)
