"""``replicas-diverge``."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.lineage import DATA, PART, Form
from meshtrace.ir.words import format_group_of, plural
from meshtrace.loop_checks.replicas.fingerprints import Divergence
from meshtrace.loop_checks.replicas.overwrites import LoneWrite

#: Why weights are taken for replicas where nothing declares them to be.
START_EQUAL, SHARE_A_GRADIENT = "they start equal", "they share their gradient"


_OWN_VALUES = {
    Form.DRAWN: "they draw random numbers from generators in different states",
    Form.CLOCK: "each reads its own clock",
    Form.LOADED: "each loads its own data",
}


def where_it_comes_in(difference: Divergence) -> str:
    root = difference.root
    what = _OWN_VALUES.get(root.form, "each uses its own indices, numbers or ops")
    if root.op == PART and root.traits == DATA:
        what = "each takes its own part of the data"
    if root.delivery is not None:
        what = f"each gets its own part of the {root.delivery.kind}"
    return f"  The ranks first differ at {root.source}, where {what}."


def and_more_weights(names: Sequence[str]) -> str:
    return f" (and {plural(len(names) - 1, 'more weight')})" if len(names) > 1 else ""


@dataclass(frozen=True, slots=True, kw_only=True)
class _WeightsDiffer(Problem):
    names: list[str] = field(default_factory=list)
    module: str
    ranks: tuple[int, int]
    axes: tuple[str, ...]
    #: Who says that they are replicas.
    reason: str

    code = "replicas-diverge"

    def _finding(self, what: str, details: Sequence[str], source: str | None) -> Finding:
        is_implied = self.reason in (START_EQUAL, SHARE_A_GRADIENT)
        why = f"since {self.reason}" if is_implied else f"as {self.reason} says"
        lines = [
            what + and_more_weights(self.names),
            "  It should be equal on ranks {} and {}, {}.".format(*self.ranks, why),
            *details,
        ]
        finding = Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=source)
        return msgspec.structs.replace(finding, module=self.module)


@dataclass(frozen=True, slots=True, kw_only=True)
class Diverged(_WeightsDiffer):
    #: How many steps were done when they first differ. None if it is their gradients that do.
    after: int | None
    #: None if only their bytes tell, on real ranks.
    difference: Divergence | None
    #: Whether they were equal all through the traced steps.
    is_late: bool = False

    @property
    def source(self) -> str | None:
        return self.difference.root.source if self.difference else None

    def finding(self) -> Finding:
        axes, name = format_group_of(self.axes, None), self.names[0]
        if self.after is None:
            what = f"the gradient of {name} differs along {axes}"
        else:
            when = f"after step {self.after}" if self.after else "before step 1"
            what = f"{name} differs along {axes} {when}"
        lines = []
        if difference := self.difference:
            lines.append(where_it_comes_in(difference))
            if (meeting := difference.meeting) and self.after != 0:
                callers = ", called from ".join(
                    dict.fromkeys((meeting.source or "", *meeting.callers))
                )
                lines.append(f"  That difference reaches the model at {callers}.")
        if self.after == 0:
            lines.append("  Make the weights with one seed on all ranks, or broadcast them.")
        elif self.is_late and difference and not difference.meeting:
            lines.append("  Write the same values on all ranks, or broadcast them.")
        else:
            lines.append(f"  No collective over {axes} makes the ranks agree before the update.")
        if self.is_late and self.reason == "DDP" and difference and difference.meeting:
            lines.append(
                "  DDP reduces only the weights that asked for a gradient when it was made, and "
                "only in calls of the wrapper outside no_sync. It stops once a weight is cast or "
                "moved."
            )
        elif self.reason == START_EQUAL:
            lines.append("  If each rank is meant to have its own, --allow this finding for it.")
        return self._finding(what, lines, self.source)


@dataclass(frozen=True, slots=True, kw_only=True)
class WrittenAlone(_WeightsDiffer):
    lone: LoneWrite

    @property
    def source(self) -> str | None:
        return self.lone.write.source

    @property
    def after(self) -> int:
        """Another state shows in the weights only after the next update."""
        return self.lone.after + (self.lone.target[1] == "state")

    def finding(self) -> Finding:
        (_, part), rank, _, write, other = self.lone
        (peer,) = set(self.ranks) - {rank}
        does = f"sets it back to step {write.step} at" if write.step else "overwrites it at"
        if part == "state":
            does = "changes its optimizer's state, seen at"
        elif write.is_pointed:
            does = "sets its .data to the values from"
        theirs = f"sets it to step {other.step}" if other else "does not"
        axes = format_group_of(self.axes, None)
        what = f"{self.names[0]} differs along {axes} after step {self.after}"
        lines = [
            f"  Rank {rank} {does} {self.source}, and rank {peer} {theirs}. Both then train on.",
            "  Write the same values on all ranks, or broadcast them.",
        ]
        return self._finding(what, lines, self.source)


@dataclass(frozen=True, slots=True, kw_only=True)
class RatesDiffer(Problem):
    ranks: tuple[int, int]
    axes: tuple[str, ...]
    names: Sequence[str]
    step: int
    #: Each rank's learning rate, and the line at which its scheduler has just stepped.
    rates: tuple[float, float]
    set_at: tuple[str | None, str | None]
    updated_at: str | None

    code = "replicas-diverge"

    def finding(self) -> Finding:
        axes = format_group_of(self.axes, None)
        lines = [
            f"{self.names[0]} differs along {axes} after step {self.step}"
            + and_more_weights(self.names),
            f"  The update at {self.updated_at} has the learning rate {self.rates[0]:.7g} on rank "
            f"{self.ranks[0]}, and {self.rates[1]:.7g} on rank {self.ranks[1]}.",
        ]
        stepped = {rank: at for rank, at in zip(self.ranks, self.set_at, strict=True) if at}
        source = next(iter(stepped.values()), self.updated_at)
        if len(stepped) == 1:
            lines.append(f"  Only rank {min(stepped)} has stepped the scheduler, at {source}.")
        lines.append("  Set the learning rate on every rank, from values that all of them share.")
        return Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=source)
