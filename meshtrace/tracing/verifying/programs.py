"""Verifying a program. Each rank compares its own results with those of the reference."""

import pickle
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from meshtrace.tracing.real_ranks import RealRanks
from meshtrace.tracing.runs import RanksFailed, Run
from meshtrace.tracing.verifying.outcomes import RUNS_WITH_OTHER_ROUNDING, Compared, RowsOfOutput
from meshtrace.worker.packing import Packed
from meshtrace.worker.tasks import Backend
from meshtrace.worker.verifying.samples import (
    Seen,
    Slot,
    adds_up,
    is_split_by_rows,
    other_inputs,
    pooled,
)
from meshtrace.worker.verifying.tasks import (
    CompareRank,
    Difference,
    Quantity,
    Reference,
    RunReference,
    SampleRank,
    Tolerance,
)
from meshtrace.worker.workloads import Outline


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
            alike = (
                replace(p, ranks=()) if isinstance(p, RanksFailed) else p for p in alone.problems
            )
            return run if run.problems else run.with_problems(*alike), False

        (reference,) = references
        compared = self._compare(outline, self.backend, reference)
        if not compared.wrong:
            return compared.with_problems(), compared.has_backward
        ours, theirs = (
            self._sampled(outline, is_reference=False),
            self._sampled(single, is_reference=True),
        )
        if other := other_inputs(ours, theirs, 1, is_job=False):
            source = other.source or compared.run.trace.source
            return compared.run.with_problems(replace(other, source=source)), False
        own = _own_to_each_rank(ours, theirs)
        compared = _without(own, compared)
        if compared.may_be_noise(self.tolerance):
            reference = self._with_noise(single, reference)
            compared = _without(own, self._compare(outline, self.backend, reference))
        outputs = [each.name for each in own if each.kind == "output"]
        rows = [name for name in outputs if theirs[Slot(1, "output", name)][0].numel > 1]
        if rows and compared.wrong and all(each.kind == "gradient" for each in compared.wrong):
            return compared.run.with_problems(
                RowsOfOutput(rows[0], compared.run.trace.source)
            ), False
        eager = compared
        if compared.wrong and self.backend != "eager":
            eager = self._compare(outline, "eager", reference)
        problems = compared.problems(self.backend, eager)
        if problems:  # That replicas then differ as well is no news.
            compared = replace(compared, run=Run(compared.run.trace))
        run = compared.with_problems(
            *(replace(each, random_gradients=self.random_gradients) for each in problems)
        )
        # A rank would draw the random gradient of its own output as if that were the whole.
        return run, compared.has_backward and not outputs

    def _sampled(self, outline: Outline, *, is_reference: bool) -> Seen:
        task = partial(SampleRank, outline.name, is_reference)
        return pooled(self.ranks.perform(outline, task)[1])

    def _with_noise(self, single: Outline, reference: Reference) -> Reference:
        """A step that fails with other rounding tells nothing, and so excuses nothing."""
        for seed in range(RUNS_WITH_OTHER_ROUNDING):
            task = partial(
                RunReference,
                single.name,
                self.random_gradients,
                earlier=reference,
                rounding_seed=seed,
            )
            reference = next(iter(self.ranks.perform(single, task)[1]), reference)
        return reference

    def _compare(self, outline: Outline, backend: Backend, reference: Reference) -> Compared:
        task = partial(
            CompareRank, outline.name, self.random_gradients, backend, reference, self.tolerance
        )
        run, results = self.ranks.perform(outline, task)
        if run.problems:
            return Compared(run)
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
        lineages = {rank: result.lineage for rank, result in enumerate(results)}
        return Compared(Run(trace, (), lineages), wrong, tuple(not_finite), has_backward)


def _own_to_each_rank(ours: Seen, theirs: Seen) -> list[Quantity]:
    """With a batch for each rank: the outputs that add up, and the gradients of the batch."""
    shared = [slot for slot in ours if slot in theirs]
    batch = [s for s in shared if s.kind == "input" and is_split_by_rows(ours[s], theirs[s])]
    outputs = [s for s in shared if batch and s.kind == "output" and adds_up(ours[s], theirs[s])]
    return [
        *(Quantity("output", str(slot.label)) for slot in outputs),
        *(Quantity(kind, str(slot.label)) for slot in batch for kind in ("gradient", "weight")),
    ]


def _without(own: list[Quantity], compared: Compared) -> Compared:
    return replace(compared, wrong={q: each for q, each in compared.wrong.items() if q not in own})
