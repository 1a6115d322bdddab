"""Data that differs between ranks where its placement says ``Replicate``."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.lineage import Ranks
from meshtrace.ir.words import format_group_of
from meshtrace.loop_checks.replicas.fingerprints import Divergence
from meshtrace.loop_checks.replicas.pairs import Pair
from meshtrace.loop_checks.replicas.problems import where_it_comes_in


class Claim(NamedTuple):
    members: Ranks
    node: int
    #: A hash of its values, if it has true ones.
    digest: int | None
    source: str | None
    module: str | None


@dataclass(frozen=True)
class Claims:
    claims: Sequence[Claim]


@dataclass(frozen=True, slots=True)
class InputsDiffer(Problem):
    ranks: tuple[int, int]
    axes: tuple[str, ...]
    claim: Claim
    difference: Divergence

    code = "replicas-diverge"

    def finding(self) -> Finding:
        axes, claim = format_group_of(self.axes, None), self.claim
        module = f"the module {claim.module} " if claim.module else "the model "
        lines = [
            f"the batch differs along {axes}, where its placement says Replicate",
            "  Ranks {} and {} give ".format(*self.ranks)
            + f"{module}different data at {claim.source}, and their results are added up as one.",
            where_it_comes_in(self.difference),
            f"  Share the data out by the data-parallel rank, so that all of {axes} get one batch.",
        ]
        finding = Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=claim.source)
        return msgspec.structs.replace(finding, module=claim.module)


def check_inputs(
    pairs: Sequence[Pair],
    claims: Mapping[int, Claims],
    is_allowed: Callable[[str, str | None], bool],
) -> Iterator[InputsDiffer]:
    """Yield the first such input, of the nearest pair of ranks."""
    for pair in (each for each in pairs if claims.keys() >= set(each.ranks)):
        both = set(pair.ranks)
        shared = ([c for c in claims[n].claims if both <= set(c.members)] for n in pair.ranks)
        for ours, theirs in zip(*shared, strict=False):
            is_equal = ours.digest is not None and ours.digest == theirs.digest
            if is_equal or ours[3:] != theirs[3:] or is_allowed(ours.module or "", ours.source):
                continue
            if difference := pair.values.difference(ours.node, theirs.node):
                yield InputsDiffer(pair.ranks, pair.axes, ours, difference)
                return
