"""What one call did to the rank, and doing that again without running it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from meshtrace._torch.generators import host_generators
from meshtrace.capture.capturing import Capture
from meshtrace.capture.steps import Steps
from meshtrace.ir import Collective
from meshtrace.machine.network.exchange import Exchange, Traffic


@dataclass(eq=False)
class Effects:
    calls: Sequence[Collective] = ()
    traffic: Traffic = field(default_factory=Traffic)
    calls_by_group: Counter[int] = field(default_factory=Counter)
    #: How far it moved the GPU's generator.
    draws: int = 0
    #: False if it drew numbers on the host, read what a peer sent, or made an update.
    may_be_repeated: bool = True


class Recorder:
    def __init__(self, capture: Capture, steps: Steps, exchange: Exchange) -> None:
        self._capture, self._steps, self._exchange = capture, steps, exchange
        self._calls = capture.stream.notes.journal.collectives
        self._counts = capture.stream.calls_by_group
        self._open: Effects | None = None

    @contextmanager
    def recording(self) -> Iterator[Effects]:
        first, updates = len(self._calls), self._steps.optimizer_calls
        on_the_host, offset, counts = host_generators(), _gpu_offset(), self._counts.copy()
        self._open = effects = Effects()
        try:
            with self._exchange.recording(effects.traffic):
                yield effects
        finally:
            self._open = None
        self._capture.settle_waits()
        effects.calls, effects.draws = tuple(self._calls[first:]), _gpu_offset() - offset
        effects.calls_by_group = self._counts - counts
        effects.may_be_repeated &= (
            self._steps.optimizer_calls == updates
            and host_generators() == on_the_host
            and effects.draws >= 0
        )

    def see_true_read(self) -> None:
        """Note that Python has read values that are not made up."""
        if self._open and self._open.traffic.has_waited:
            self._open.may_be_repeated = False

    def repeat(self, effects: Effects) -> None:
        self._calls += effects.calls
        self._counts.update(effects.calls_by_group)
        self._exchange.repeat(effects.traffic)
        if effects.draws:
            _gpu_generator().set_offset(_gpu_offset() + effects.draws)


def _gpu_generator() -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()]


def _gpu_offset() -> int:
    return _gpu_generator().get_offset() if torch.cuda.is_initialized() else 0
