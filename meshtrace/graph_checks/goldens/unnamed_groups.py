"""Holding a job against a golden that knows its groups only by their members."""

from collections import defaultdict
from dataclasses import replace

import msgspec

from meshtrace.graph_checks.goldens.golden_format import Golden, Section
from meshtrace.ir import Collective
from meshtrace.ir.layout import WORLD_AXIS, Layout


def by_members(golden: Golden, world: int) -> Golden:
    """Return a golden as it would be if its job had no axis but the world."""
    layout = Layout(golden.mesh)

    def unnamed(call: Collective, rank: int) -> Collective:
        members = layout.members(call, rank)
        axes, ranks = ((WORLD_AXIS,), None) if len(members) == world else ((), members)
        return msgspec.structs.replace(call, axes=axes, ranks=ranks, layout=None)

    alike: dict[tuple[tuple[Collective, ...], int | None], list[int]] = defaultdict(list)
    for section in golden.sections:
        for rank in section.ranks or (0,):
            alike[tuple(unnamed(c, rank) for c in section.collectives), section.steps].append(rank)
    sections = (Section(tuple(ranks), calls, steps) for (calls, steps), ranks in alike.items())
    return replace(golden, mesh={WORLD_AXIS: world}, sections=tuple(sections))
