"""``replicas-diverge`` and ``divergent-branch``."""

import msgspec

from meshtrace.graph_checks.branches import Divergent
from meshtrace.graph_checks.replicas import SHARE_A_GRADIENT, START_EQUAL, Diverged
from meshtrace.ir import Finding
from meshtrace.ir.fingerprints import Difference
from meshtrace.ir.lineage import Form
from meshtrace.ir.notation import format_change
from meshtrace.ir.words import format_group_of, plural
from meshtrace.reports.wording.base import word

_OWN_VALUES = {
    Form.DRAWN: "random numbers, from a generator that each rank has in another state",
    Form.LOADED: "data of its own",
}


def _comes_in(difference: Difference) -> str:
    root = difference.root
    what = _OWN_VALUES.get(root.form, "a number, an index or an op that differs between ranks")
    if root.delivery is not None:
        what = f"its share of a {root.delivery.kind}".replace(" a a", " an a")
    return f"  A rank's own value comes in at {root.source}: {what}."


def _and_more(names: list[str] | tuple[str, ...]) -> str:
    return f", like {plural(len(names) - 1, 'more weight')}" if len(names) > 1 else ""


@word.register
def diverged(problem: Diverged) -> Finding:
    axes, name = format_group_of(problem.axes, None), problem.names[0]
    if problem.after is None:
        what = f"the gradient of {name} differs along {axes}"
    else:
        when = f"after step {problem.after}" if problem.after else "before step 1"
        what = f"{name} differs along {axes} {when}"
    is_implied = problem.reason in (START_EQUAL, SHARE_A_GRADIENT)
    why = f"since {problem.reason}" if is_implied else f"as {problem.reason} says"
    lines = [
        what + _and_more(problem.names),
        "  Ranks {} and {} should hold the same, {}.".format(*problem.ranks, why),
    ]
    if difference := problem.difference:
        lines.append(_comes_in(difference))
        if (meeting := difference.meeting) and problem.after != 0:
            callers = ", called from ".join(dict.fromkeys((meeting.source or "", *meeting.callers)))
            lines.append(f"  It meets the weights at {callers}.")
    if problem.after == 0:
        lines.append("  Make the weights with one seed on all ranks, or broadcast them.")
    else:
        lines.append(f"  No collective over {axes} evens it out on its way into the weight.")
    source = problem.difference.root.source if problem.difference else None
    finding = Finding.of("replicas-diverge", "\n".join(lines), ranks=problem.ranks, source=source)
    return msgspec.structs.replace(finding, module=problem.module)


@word.register
def divergent(problem: Divergent) -> Finding:
    branch, axes = problem.branch, format_group_of(problem.axes, None)
    read = f"the value read at {branch.source} can differ along {axes}"
    if problem.difference is None:
        read = f"the value read at {branch.source} is not read on rank {problem.ranks[1]}"
    turn = f"the branch at {branch.turns_at} goes the other way, and " * bool(branch.turns_at)
    if branch.is_unfinished:
        code, what = "value-dependent", "may decide the schedule"
        then = "the rank could not be followed to the end of its step"
    elif problem.weights:
        code, what = "replicas-diverge", f"decides {problem.weights[0]}{_and_more(problem.weights)}"
        then = f"{turn}rank {problem.ranks[0]} gets other weights than rank {problem.ranks[1]}"
    else:
        code, what = "divergent-branch", "decides whether a collective runs"
        then = turn + format_change(branch.expected, branch.actual)
    lines = [f"{read}, and {what}", f"  With {branch.other} in its place, {then}."]
    lines += [_comes_in(problem.difference)] if problem.difference else []
    if not branch.is_unfinished:
        lines.append(f"  Reduce the value over {axes} first, so that all ranks decide alike.")
    return Finding.of(code, "\n".join(lines), ranks=problem.ranks, source=branch.source)
