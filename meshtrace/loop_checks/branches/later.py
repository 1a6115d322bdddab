"""Which reads of the later steps are tried with other values, and how far."""

from collections.abc import Collection, Hashable

from meshtrace.capture.steps import Steps
from meshtrace.ir.lineage import DATA, LEARNT, Form, Nodes
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import MAX_OPS, TrialOrder
from meshtrace.tracing.rank import Rank

#: A trial goes on for at most so many steps, and a snapshot is no further behind.
_MAX_STEPS = 100
#: A place that the traced steps have tried is tried again if its snapshot is from this step on.
_SECOND_TRY_FROM = 9


def is_due_again(read: Read, steps_since: int) -> bool:
    """Return whether to replace a snapshot. A late one is past a warm-up, and has a best value."""
    return steps_since >= min(read.step / 2, _MAX_STEPS)


def reaches(read: Read, steps: Steps) -> bool:
    """Return whether a trial from this snapshot would get as far as the rank is now."""
    return steps.current - read.step < _MAX_STEPS and steps.ops - read.ops <= MAX_OPS


def is_worth_a_trial(read: Read, tried_before: Collection[Hashable]) -> bool:
    return read.place not in tried_before or read.step >= _SECOND_TRY_FROM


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


def order_for(read: Read, order: TrialOrder, rank: Rank, *, is_whole: bool) -> TrialOrder:
    """``is_whole`` follows the trial until the script ends."""
    exit, leaves_at = rank.exit, rank.exit.step if rank.exit else rank.last_step
    order = order._replace(is_later=True)
    if is_whole or leaves_at is None:
        return order
    if read.step + 2 >= leaves_at:
        return order._replace(last_step=read.step + 2, may_trace=False)
    if exit and (exit.has_epochs or read.is_summed) and leaves_at <= read.step + _MAX_STEPS:
        # Leaving ends an epoch, however long, and runs a last step. A mean may decide things there.
        return order._replace(last_step=leaves_at + 1, may_trace=not exit.is_traced)
    return order._replace(last_step=min(read.step + _MAX_STEPS, leaves_at - 2))
