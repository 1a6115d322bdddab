"""The problems with a value that Python reads: it parts the ranks, or it is only a stand-in."""

from dataclasses import dataclass

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.notation import format_change
from meshtrace.ir.words import format_group_of
from meshtrace.loop_checks.branches.outcomes import MAX_READS, Branch, Guess
from meshtrace.loop_checks.replicas.fingerprints import Divergence
from meshtrace.loop_checks.replicas.problems import and_more_weights, where_it_comes_in


@dataclass(frozen=True, slots=True, kw_only=True)
class _PartingRead(Problem):
    """A value that can differ between two ranks."""

    branch: Branch
    ranks: tuple[int, int]
    axes: tuple[str, ...]
    #: None if the second rank never reads the value.
    difference: Divergence | None

    def _finding(self, what: str, then: str, *, has_remedy: bool = True) -> Finding:
        branch, axes = self.branch, format_group_of(self.axes, None)
        how = (
            f"can differ along {axes}"
            if self.difference
            else f"is not read on rank {self.ranks[1]}"
        )
        is_elsewhere = branch.turns_at and branch.turns_at != branch.source
        turn = f"the branch at {branch.turns_at} goes the other way, and " if is_elsewhere else ""
        lines = [
            f"the value read at {branch.source} {how}, and {what}",
            f"  If {branch.supposing}, {turn}{then}.",
        ]
        if self.difference:
            lines.append(where_it_comes_in(self.difference))
        if has_remedy:
            usual = f"Reduce the value over {axes} first, so that all ranks decide alike."
            if "lightning/" in (branch.source or ""):
                usual += " Under Lightning, log it with sync_dist=True."
            lines.append(f"  {branch.remedy or usual}")
        return Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=branch.source)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadDecidesCalls(_PartingRead):
    code = "divergent-branch"

    def finding(self) -> Finding:
        change = format_change(self.branch.expected, self.branch.actual)
        return self._finding("decides whether a collective runs", change)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadDecidesWeights(_PartingRead):
    #: The replicas that would part, although the calls stay the same.
    weights: tuple[str, ...]

    code = "replicas-diverge"

    def finding(self) -> Finding:
        then = "rank {} gets other weights than rank {}".format(*self.ranks)
        what = "the learning rate of " * self.branch.is_of_a_rate + self.weights[0]
        return self._finding(f"decides {what}{and_more_weights(self.weights)}", then)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadNotFollowed(_PartingRead):
    code = "value-dependent"

    def finding(self) -> Finding:
        then = "the rank could not be followed to the end of its step"
        return self._finding("may decide the schedule", then, has_remedy=False)


@dataclass(frozen=True, slots=True)
class StandInDecides(Problem):
    guess: Guess
    rank: int

    code = "value-dependent"

    def finding(self) -> Finding:
        guess = self.guess
        if guess.changes == "unknown":
            first = f"the value read at {guess.source} is a stand-in, and may decide the schedule"
            then = "the rank did not get to the end of its step"
        else:
            first = f"the schedule rests on a stand-in for the value read at {guess.source}"
            then = format_change(guess.expected, guess.actual, in_sizes=guess.changes == "sizes")
        message = f"{first}\n  If {guess.supposing}, {then}."
        return Finding.of(self.code, message, ranks=[self.rank], source=guess.source)


@dataclass(frozen=True, slots=True)
class TooManyReads(Problem):
    #: The first read for which no other values were tried.
    source: str
    rank: int

    code = "value-dependent"

    def finding(self) -> Finding:
        message = (
            f"values are read in more than {MAX_READS} places, so no other values were tried "
            "from this one on"
        )
        return Finding.of(self.code, message, ranks=[self.rank], source=self.source)
