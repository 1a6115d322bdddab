"""Tells when the workers of a DataLoader give the same samples, as each reads a whole stream."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from meshtrace._torch import frames
from meshtrace.loop_checks.data.batches import Parts, have_an_equal_part
from meshtrace.loop_checks.data.samplers import asks_for_its_process
from meshtrace.machine.tensors.loaders import Worker, Workers

#: So many batches of each of the first two workers are compared.
_ROUNDS = 2
#: Their samples are compared in any order too: so many, in the first epochs of any stream.
_MAX_SAMPLES, _EPOCHS = 4096, 3
#: Fewer samples than this may be the same by chance.
_MANY_SAMPLES = 16


@dataclass
class _Given:
    """What one worker has given."""

    batches: list[Parts] = field(default_factory=list)
    samples: list[int | None] = field(default_factory=list)


class Duplicates:
    def __init__(self) -> None:
        self._given = WeakKeyDictionary[Worker, _Given]()
        self._ends = 0
        #: The line that has fetched them, and the number of workers.
        self.found: tuple[str | None, int] | None = None

    def _of(self, worker: Worker) -> _Given | None:
        info = worker.info
        if self.found or info.num_workers < 2 or worker.number >= 2 or info.is_known:
            return None
        may_share = asks_for_its_process(type(info.dataset))
        return None if may_share else self._given.setdefault(worker, _Given())

    def see_samples(self, worker: Worker, digests: Iterable[int | None]) -> None:
        own = self._of(worker) if self._ends < _EPOCHS else None
        if own and len(own.samples) < _MAX_SAMPLES:
            own.samples += digests

    def wants_a_batch(self, workers: Workers) -> bool:
        return (own := self._of(workers.last)) is not None and len(own.batches) < _ROUNDS

    def see_batch(self, workers: Workers, parts: Parts) -> None:
        self._given[workers.last].batches.append(parts)
        if both := self._first_two(workers):
            pairs = list(zip(*(each.batches for each in both), strict=False))
            if len(pairs) == _ROUNDS and have_an_equal_part(pairs):
                self.found = (frames.own_line(), workers.last.info.num_workers)

    def see_end(self, workers: Workers) -> None:
        """Workers that draw their samples at random share some too, but each repeats its own."""
        if both := self._first_two(workers):
            first, second = (set(each.samples) - {None} for each in both)
            is_one_pass = len(first) + len(second) == sum(len(each.samples) for each in both)
            if is_one_pass and len(first & second) >= max(_MANY_SAMPLES, 0.9 * len(first)):
                self.found = (frames.own_line(), workers.last.info.num_workers)
        self._ends += 1

    def _first_two(self, workers: Workers) -> list[_Given]:
        both = list(filter(None, map(self._of, workers.all[:2])))
        return both if len(both) == 2 else []
