"""Whether all ranks make the same groups. torch names a group by its count, so they must."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshtrace.graph_checks.hangs.problems import GroupMade, GroupsDiffer
from meshtrace.tracing.results import Run


@dataclass(frozen=True, slots=True)
class GroupsMade:
    """A rank's calls of ``new_group``, in order."""

    calls: Sequence[GroupMade]


def check_new_groups(run: Run) -> Iterator[GroupsDiffer]:
    reports = run.reports(GroupsMade)
    for number, calls in enumerate(itertools.zip_longest(*(r.calls for r in reports.values()))):
        ranks: dict[GroupMade | None, list[int]] = defaultdict(list)
        for rank, call in zip(reports, calls, strict=True):
            if call is not None or run.results[rank].finished:
                ranks[call].append(rank)
        if len({call and call.ranks for call in ranks}) > 1:
            yield GroupsDiffer(number, list(ranks.items()))
            return
