"""Which reads of the later steps are tried with other values, and how far."""

from collections.abc import Collection, Hashable

from meshtrace.ir.lineage import DATA, LEARNT, Form, Nodes
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import TrialOrder

#: A stand-in's snapshot is made anew after so many steps, since replayed ones have few ops.
MAX_STEPS_BEHIND = 100
#: A trial goes on for so many steps.
_STEPS = 2


def is_worth_a_trial(read: Read, tried_before: Collection[Hashable]) -> bool:
    """A place is tried a second time late in the run, since its test may wait for a warm-up."""
    return read.place not in tried_before or read.step > MAX_STEPS_BEHIND


def may_differ(value: int, nodes: Nodes, ranks: Collection[int]) -> bool:
    """Return False if all data that went into a value has been shared among these ranks since."""
    waiting, seen = [value], {value}
    while waiting:
        node = nodes[waiting.pop()]
        if node.delivery is not None:
            if not (node.delivery.is_shared and set(ranks) <= set(node.delivery.members)):
                return True
        elif node.form in (Form.CLOCK, Form.DRAWN) or (
            node.traits & (DATA | LEARNT) and not node.operands
        ):
            return True
        else:
            waiting += (new := set(node.operands) - seen)
            seen |= new
    return False


def order_for(
    read: Read, order: TrialOrder, leaves_at: int | None, *, is_whole: bool
) -> TrialOrder:
    """``is_whole`` follows the trial until the script ends."""
    if is_whole:
        return order._replace(is_later=True)
    last = read.step + _STEPS
    may_trace = leaves_at is None or last + 1 < leaves_at
    return order._replace(is_later=True, last_step=last, may_trace=may_trace)
