"""``verify``: run the reference, then the ranks, and gather what they found to be wrong."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import msgspec

from meshtrace.ir.finding import Problem
from meshtrace.tracing.real_ranks import RealRanks
from meshtrace.tracing.runs import RanksFailed, Run
from meshtrace.worker.packing import Packed
from meshtrace.worker.tasks import Backend
from meshtrace.worker.verifying.tasks import (
    CompareRank,
    Difference,
    Quantity,
    Reference,
    RunReference,
    Tolerance,
)
from meshtrace.worker.workloads import Outline

_MAX_PROBLEMS = 10
_RUNS_WITH_OTHER_ROUNDING = 2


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
    #: Whether it takes random output gradients to show.
    random_gradients: bool
    source: str | None
    #: Further wrong quantities, for which there is no room.
    others: tuple[Quantity, ...] = ()


@dataclass(frozen=True, slots=True)
class _Compared:
    run: Run
    wrong: Mapping[Quantity, Mapping[int, Difference]] = field(default_factory=dict)
    has_backward: bool = False
    not_finite: tuple[Quantity, ...] = ()

    def verdict_on(self, quantity: Quantity) -> Literal["right", "wrong"] | Problem:
        if self.run.problems:
            return self.run.problems[0]
        return "wrong" if quantity in self.wrong else "right"


@dataclass(frozen=True)
class Verifier:
    ranks: RealRanks
    backend: Backend
    tolerance: Tolerance
    random_gradients: bool = False

    def verify(self, outline: Outline) -> Run:
        self.ranks.require_room(outline, with_reference=True)
        run, has_backward = self._verify_once(outline)
        if run.problems or not has_backward:
            return run
        again, _ = replace(self, random_gradients=True)._verify_once(outline)
        return run.with_problems(*again.problems)

    def _verify_once(self, outline: Outline) -> tuple[Run, bool]:
        single = replace(outline, mesh=dict.fromkeys(outline.mesh, 1))
        task = partial(RunReference, outline.name, self.random_gradients)
        alone, references = self.ranks.perform(single, task)
        if alone.problems:
            # The ranks come first: the same fault in them is the one to show, with its ranks.
            run = self._compare(outline, self.backend, Packed(pickle.dumps({}))).run
            own = (
                replace(p, ranks=()) if isinstance(p, RanksFailed) else p for p in alone.problems
            )
            return run if run.problems else run.with_problems(*own), False

        (reference,) = references
        compared = self._compare(outline, self.backend, reference)
        differences = (each for by_rank in compared.wrong.values() for each in by_rank.values())
        if self.tolerance.atol is None and any(each.index is not None for each in differences):
            reference = self._with_noise(single, reference)
            compared = self._compare(outline, self.backend, reference)
        eager = compared
        if compared.wrong and self.backend != "eager":
            eager = self._compare(outline, "eager", reference)
        problems = [
            WrongNumbers(
                quantity,
                by_rank,
                self.backend,
                eager.verdict_on(quantity),
                self.random_gradients,
                compared.run.trace.source,
            )
            for quantity, by_rank in compared.wrong.items()
        ]
        if others := tuple(problem.quantity for problem in problems[_MAX_PROBLEMS:]):
            problems[_MAX_PROBLEMS - 1 :] = [replace(problems[_MAX_PROBLEMS - 1], others=others)]
        run = compared.run.with_problems(*problems)
        if compared.not_finite:
            run = run.with_problems(NotFinite(compared.not_finite, run.trace.source))
        return run, compared.has_backward

    def _with_noise(self, single: Outline, reference: Reference) -> Reference:
        """A step that fails with other rounding tells nothing, and so excuses nothing."""
        for seed in range(_RUNS_WITH_OTHER_ROUNDING):
            task = partial(
                RunReference,
                single.name,
                self.random_gradients,
                earlier=reference,
                rounding_seed=seed,
            )
            reference = next(iter(self.ranks.perform(single, task)[1]), reference)
        return reference

    def _compare(self, outline: Outline, backend: Backend, reference: Reference) -> _Compared:
        task = partial(
            CompareRank, outline.name, self.random_gradients, backend, reference, self.tolerance
        )
        run, results = self.ranks.perform(outline, task)
        if run.problems:
            return _Compared(run)
        wrong: dict[Quantity, dict[int, Difference]] = defaultdict(dict)
        for rank, result in enumerate(results):
            for quantity, difference in result.differences.items():
                wrong[quantity][rank] = difference
        compared = {quantity for result in results for quantity in result.compared}
        for rank, result in enumerate(results):
            for quantity in (each for each in result.absent if each not in compared):
                wrong[quantity][rank] = Difference(None, "a value")
        if not compared and not wrong:
            nothing = Difference("empty", "nothing either, so nothing was compared")
            wrong[Quantity("output", "output")] = dict.fromkeys(range(len(results)), nothing)
        trace = msgspec.structs.replace(run.trace, torch=results[0].torch)
        has_backward = any(result.has_backward for result in results)
        not_finite = {q: None for result in results for q in result.not_finite if q not in wrong}
        return _Compared(Run(trace), wrong, has_backward, tuple(not_finite))
