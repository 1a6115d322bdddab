"""Runs the trials of a rank that has ended or failed, and says what they have shown."""

import re
import traceback
from collections.abc import Collection, Sequence

from meshtrace._torch import frames
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.ir.layout import Layout
from meshtrace.loop_checks.branches import later
from meshtrace.loop_checks.branches.drift import Drift
from meshtrace.loop_checks.branches.errors import is_raised_on_purpose
from meshtrace.loop_checks.branches.outcomes import MAX_VISITS, LaterReads, TriedReads
from meshtrace.loop_checks.branches.rate_drift import RateDrift
from meshtrace.loop_checks.branches.read_log import ReadLog
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import TrialOrder
from meshtrace.loop_checks.branches.trends import trend_to_go_on
from meshtrace.loop_checks.branches.trials import Trials
from meshtrace.machine.network.mailbox import Mail, Mailbox
from meshtrace.tracing.failures.failure import Raised
from meshtrace.tracing.rank import Rank

_TYPOS = (NameError, AttributeError, ImportError, TypeError)


class Conclusion:
    def __init__(self, rank: Rank, reads: ReadLog, mailbox: Mailbox, rates: RateDrift) -> None:
        self._rank, self._reads, self._mailbox, self._rates = rank, reads, mailbox, rates
        self._steps, self._provenance = rank.steps, rank.capture.observer(Provenance)

    def is_due_to(self, error: BaseException, read: Read) -> bool:
        """Return whether the script would have gone on with another value in place of this one."""
        is_a_check = is_raised_on_purpose(error) or isinstance(error, AssertionError | SystemExit)
        if (isinstance(error, _TYPOS) or _is_behind_a_test(error)) and not is_a_check:
            return False
        return self._trials([read]).gets_past(read, Raised.of(error).source, is_a_check=is_a_check)

    def of_traced_steps(self, *, only_choices: bool) -> TriedReads:
        rank, reads = self._rank, self._worth_trying()
        if only_choices:
            reads = [read for read in reads if read.origin and read.origin.kind == "choice"]
        guesses, balanced, branches = self._trials(reads).run(reads)
        values = dict(self._reads.values)
        self._provenance.also_needed += (node for nodes in values.values() for node in nodes)
        layout = Layout(*rank.stream.groups.mesh())
        rank.hints.groups_to_compare += (
            layout.members(call, rank.number)
            for branch in branches
            for call in (branch.expected, branch.actual)
            if call and set(call.axes) <= layout.mesh.keys()
        )
        return TriedReads(
            values=values,
            branches=branches,
            guesses=guesses,
            balanced=balanced,
            first_left_out=self._reads.first_left_out,
        )

    def of_later_steps(self, *, has_trend: bool) -> LaterReads:
        reads = self._worth_trying()
        rank, provenance, updates = self._rank, self._provenance, self._steps.done
        trend, deciding = None, list[Read]()
        if not has_trend and (rank.last_step is None or updates < rank.last_step):
            trend, deciding = trend_to_go_on(reads, updates, self._mail(), rank.process.say)
        tried, nodes = self._reads.tried_before, provenance.contents.nodes
        due = [
            read
            for read in reads
            if (read in deciding or later.is_worth_a_trial(read, tried))
            and later.may_differ(read.node, nodes, rank.spec.contributors)
        ]
        _, _, branches = self._trials(due, to_the_end=deciding).run(due)
        # A peer must be able to tell a value that was not tried from one that is never read.
        unknown = provenance.contents.unknown()
        values = {place: [unknown] for place in (*tried, *self._reads.values)}
        values |= {read.place: self._reads.values[read.place][:MAX_VISITS] for read in due}
        provenance.also_needed += (node for own in values.values() for node in own)
        found = [each for each in branches if not each.is_unfinished]
        return LaterReads(
            reads=TriedReads(
                values=values, branches=found, first_left_out=self._reads.first_left_out
            ),
            lineage=provenance.lineage(),
            trend=trend,
            stops_at=next((read.source for read in deciding), None),
        )

    def _worth_trying(self) -> list[Read]:
        return self._reads.worth_trying(self._provenance.contents.nodes, self._mailbox)

    def _mail(self) -> Mail:
        return Mail(self._mailbox.history, self._mailbox.sent, {})

    def _trials(self, reads: Sequence[Read], *, to_the_end: Collection[Read] = ()) -> Trials:
        rank, steps = self._rank, self._steps
        order = TrialOrder(
            other=None,
            reads=(),
            calls=rank.stream.notes.journal.collectives[: steps.end],
            visits={},
            starts=steps.starts,
            trainings=steps.trainings,
            updates=steps.updates,
            mail=self._mail(),
            was_stopped=rank.was_stopped,
            fetching={read.place for read in reads if read.only_fetches},
            by_helpers=rank.helpers.calls,
            metrics=self._rates.metrics,
        )

        def order_for(read: Read) -> TrialOrder:
            if not rank.stream.is_later:
                return order
            return later.order_for(read, order, rank, is_whole=read in to_the_end)

        peers = rank.spec.contributors
        drift = self._rates if rank.stream.is_later else Drift(self._provenance, peers)
        nodes = self._provenance.contents.nodes
        return Trials(order_for, drift, nodes, rank.process.say, rank.spec.cores)


def _is_behind_a_test(error: BaseException) -> bool:
    """Return whether an error comes from the body of an ``if`` that is written on one line."""
    own = [f for f in traceback.extract_tb(error.__traceback__) if frames.is_user_file(f.filename)]
    return any(re.match(r"(el)?if .*: \S", frame.line or "") for frame in own[-1:])
