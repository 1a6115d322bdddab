"""``replicas-diverge``."""

from dataclasses import dataclass, field

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.lineage import Form
from meshtrace.ir.words import format_group_of, plural
from meshtrace.loop_checks.replicas.fingerprints import Divergence

#: Why weights are taken for replicas where nothing declares them to be.
START_EQUAL, SHARE_A_GRADIENT = "they start equal", "they share their gradient"


_OWN_VALUES = {
    Form.DRAWN: "random numbers, from a generator that each rank has in another state",
    Form.CLOCK: "the time on its own clock",
    Form.LOADED: "data of its own",
}


def where_it_comes_in(difference: Divergence) -> str:
    root = difference.root
    what = _OWN_VALUES.get(root.form, "a number, an index or an op that differs between ranks")
    if root.delivery is not None:
        what = f"its share of a {root.delivery.kind}".replace(" a a", " an a")
    return f"  A rank's own value comes in at {root.source}: {what}."


def and_more_weights(names: list[str] | tuple[str, ...]) -> str:
    return f", like {plural(len(names) - 1, 'more weight')}" if len(names) > 1 else ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Diverged(Problem):
    names: list[str] = field(default_factory=list)
    module: str
    ranks: tuple[int, int]
    axes: tuple[str, ...]
    #: Who says that they are replicas.
    reason: str
    #: How many steps were done when they first differ. None if it is their gradients that do.
    after: int | None
    #: None if only their bytes tell, on real ranks.
    difference: Divergence | None

    code = "replicas-diverge"

    def finding(self) -> Finding:
        axes, name = format_group_of(self.axes, None), self.names[0]
        if self.after is None:
            what = f"the gradient of {name} differs along {axes}"
        else:
            when = f"after step {self.after}" if self.after else "before step 1"
            what = f"{name} differs along {axes} {when}"
        is_implied = self.reason in (START_EQUAL, SHARE_A_GRADIENT)
        why = f"since {self.reason}" if is_implied else f"as {self.reason} says"
        lines = [
            what + and_more_weights(self.names),
            "  Ranks {} and {} should hold the same, {}.".format(*self.ranks, why),
        ]
        if difference := self.difference:
            lines.append(where_it_comes_in(difference))
            if (meeting := difference.meeting) and self.after != 0:
                callers = ", called from ".join(
                    dict.fromkeys((meeting.source or "", *meeting.callers))
                )
                lines.append(f"  It meets the weights at {callers}.")
        if self.after == 0:
            lines.append("  Make the weights with one seed on all ranks, or broadcast them.")
        else:
            lines.append(f"  No collective over {axes} evens it out on its way into the weight.")
        source = self.difference.root.source if self.difference else None
        finding = Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=source)
        return msgspec.structs.replace(finding, module=self.module)
