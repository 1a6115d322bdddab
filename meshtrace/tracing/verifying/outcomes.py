"""What ``verify`` can find, for programs and jobs alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from meshtrace.ir.finding import Problem
from meshtrace.tracing.runs import RanksFailed, Run
from meshtrace.worker.tasks import Backend
from meshtrace.worker.verifying.tasks import Difference, Quantity, Tolerance, Unpaired

_MAX_PROBLEMS = 10
RUNS_WITH_OTHER_ROUNDING = 2


@dataclass(frozen=True, slots=True)
class NotFinite(Problem):
    """Both sides have NaN, so that their being equal shows nothing."""

    quantities: tuple[Quantity, ...]
    source: str | None


@dataclass(frozen=True, slots=True)
class WrongNumbers(Problem):
    quantity: Quantity
    by_rank: Mapping[int, Difference]
    backend: Backend
    #: How it is without the compiler, or what kept that run from telling.
    when_eager: Literal["right", "wrong"] | Problem
    source: str | None
    #: Whether it takes random output gradients to show.
    random_gradients: bool = False
    #: Further wrong quantities, for which there is no room.
    others: tuple[Quantity, ...] = ()
    is_job: bool = False
    #: A module that takes statistics over its own rank's batch.
    batch_norm: str | None = None


@dataclass(frozen=True, slots=True)
class OtherWeights(Problem):
    weights: Sequence[Unpaired]
    source: str | None


@dataclass(frozen=True, slots=True)
class OtherSteps(Problem):
    """The ranks and the reference agree as far as both got."""

    steps: tuple[int, int]
    source: str | None


@dataclass(frozen=True, slots=True)
class RowsOfOutput(Problem):
    """Each rank starts its backward from its own rows, so no one gradient is the right one."""

    name: str
    source: str | None


@dataclass(frozen=True, slots=True)
class NoReference(Problem):
    """A job's reference cannot run, and its ranks can."""

    cause: RanksFailed | str
    is_given: bool
    source: str | None


@dataclass(frozen=True, slots=True)
class Compared:
    run: Run
    wrong: Mapping[Quantity, Mapping[int, Difference]] = field(default_factory=dict)
    not_finite: tuple[Quantity, ...] = ()
    has_backward: bool = False

    def verdict_on(self, quantity: Quantity) -> Literal["right", "wrong"] | Problem:
        if self.run.problems:
            return self.run.problems[0]
        return "wrong" if quantity in self.wrong else "right"

    def may_be_noise(self, tolerance: Tolerance) -> bool:
        differences = (each for by_rank in self.wrong.values() for each in by_rank.values())
        return tolerance.atol is None and any(each.index is not None for each in differences)

    def problems(
        self, backend: Backend, eager: "Compared", most: int = _MAX_PROBLEMS
    ) -> list[WrongNumbers]:
        source = self.run.trace.source
        problems = [
            WrongNumbers(quantity, by_rank, backend, eager.verdict_on(quantity), source)
            for quantity, by_rank in self.wrong.items()
        ]
        if others := tuple(problem.quantity for problem in problems[most:]):
            problems[most - 1 :] = [replace(problems[most - 1], others=others)]
        return problems

    def with_problems(self, *problems: Problem) -> Run:
        hidden = [NotFinite(self.not_finite, self.run.trace.source)] * bool(self.not_finite)
        return self.run.with_problems(*problems, *hidden)
