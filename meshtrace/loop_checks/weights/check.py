"""Which weights are left untrained on every rank that has them, and the words for that."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.lineage import Lineage, Nodes
from meshtrace.ir.modules import common_module
from meshtrace.ir.words import plural
from meshtrace.loop_checks.replicas.problems import and_more_weights
from meshtrace.tracing.results import Run

Why = Literal["no gradient", "no optimizer", "a copy", "no step", "not listed"]
_EXPLANATIONS: Mapping[Why, str] = {
    "no gradient": "The optimizer holds it, but it gets no gradient. The loss may not use it, a "
    "detach() or a no_grad may lie between, or zero_grad() may come before step(). If that is "
    "meant, freeze it.",
    "no optimizer": "It gets a gradient, but no optimizer holds it. Give it to the optimizer, or "
    "freeze it with requires_grad_(False).",
    "a copy": "It gets a gradient, but the optimizer holds another tensor in its place. Make the "
    "optimizer after the model has its final layers, and is moved and sharded. If FSDP has run a "
    "forward by then, call model.reshard() first.",
    "no step": "It gets a gradient, but the step() of its optimizer is never called.",
    "not listed": "It is no parameter of its module, since moving an nn.Parameter gives a plain "
    "tensor. Move the tensor first, and then make the nn.Parameter.",
}


class Suspect(NamedTuple):
    why: Why
    module: str
    #: Whether the rank has seen for itself that nothing writes it.
    is_unchanged: bool = False
    #: For a model that first trains after the traced steps: the steps before that.
    since: int = 0


@dataclass(frozen=True)
class Unstepped:
    """The weights of one rank that no optimizer has been seen to update."""

    suspects: Mapping[str, Suspect]
    #: The names of all its weights.
    names: frozenset[str]
    steps: int
    #: The line of the optimizer's step.
    source: str | None
    #: Whether it made no update, in enough backward calls for one by hand to have been noticed.
    never_updates: bool


@dataclass(frozen=True, slots=True)
class Untrained(Problem):
    names: Sequence[str]
    why: Why
    module: str | None
    steps: int
    source: str | None

    code = "untrained"

    def finding(self) -> Finding:
        message = (
            f"{self.names[0]} does not change in {plural(self.steps, 'step')}"
            f"{and_more_weights(list(self.names))}\n  {_EXPLANATIONS[self.why]}"
        )
        finding = Finding.of(self.code, message, source=self.source)
        return msgspec.structs.replace(finding, module=self.module)


def check_untrained(run: Run) -> Iterator[Untrained]:
    reports, lineages = run.reports(Unstepped), run.reports(Lineage)
    found: dict[tuple[Why, int], dict[str, str]] = defaultdict(dict)
    for name, (why, module, _, since) in (
        each for own in reports.values() for each in own.suspects.items()
    ):
        holders = {rank: own for rank, own in reports.items() if name in own.names}
        if all(_is_unchanged(name, own, lineages.get(rank)) for rank, own in holders.items()):
            found[why, since][name] = module
    for (why, since), modules in found.items():
        first = next(iter(reports.values()))
        module = common_module(modules.values())
        source = first.source or run.trace.source
        yield Untrained(list(modules), why, module, first.steps - since, source)


def _is_unchanged(name: str, own: Unstepped, lineage: Lineage | None) -> bool:
    """Something other than an optimizer may change a weight, as ZeRO's gather does."""
    if name not in own.suspects:
        return False
    if lineage is None or name not in lineage.weights or own.suspects[name].since:
        return own.never_updates or own.suspects[name].is_unchanged
    history = lineage.weights[name].history
    later = [node for moment, node in sorted(history.items()) if moment > (1, 0)]
    return all(_is_made_of(new, old, lineage.nodes) for old, new in itertools.pairwise(later))


def _is_made_of(new: int, old: int, nodes: Nodes) -> bool:
    """Return whether nothing but the old value has gone into the new one, as with a clamp."""
    waiting, seen = [new], {old}
    while waiting:
        if (number := waiting.pop()) not in seen:
            seen.add(number)
            if number < old or nodes[number].delivery or not nodes[number].operands:
                return False
            waiting += nodes[number].operands
    return True
