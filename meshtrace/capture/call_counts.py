"""Holding the schedule against gloo's own count of each group's calls.

That count is kept in C++, so it also has the calls that reach a backend by a way unknown to us.
"""

from collections import Counter

import torch.distributed as dist

from meshtrace._torch.c10d import gloo_call_counts
from meshtrace._torch.comm_ops import gloo_calls
from meshtrace.capture.events import CallStarted, StepStarted
from meshtrace.capture.stream import Observer, Stream
from meshtrace.ir.words import plural


class CallCounts(Observer):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._expected: Counter[dist.ProcessGroup] = Counter()

    def on_start(self, event: StepStarted) -> None:
        self._expected.update(gloo_call_counts())

    def on_call(self, event: CallStarted) -> None:
        if event.collectives[0].backend == "gloo":
            self._expected[event.group] += gloo_calls(event.op, event.arguments)

    def finish(self) -> None:
        for group, count in gloo_call_counts().items():
            if (unseen := count - self._expected[group]) > 0:
                self.stream.report(
                    "unknown-collective",
                    f"gloo counted {plural(unseen, 'more call')} over "
                    f"{self.stream.groups.span(group)} than the schedule holds\n"
                    "  Something calls the backend directly, past torch's dispatcher.",
                )
