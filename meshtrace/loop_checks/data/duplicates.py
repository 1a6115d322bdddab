"""Tells when the workers of a DataLoader give the same batches, as each reads a whole stream."""

from weakref import WeakKeyDictionary

from meshtrace._torch import frames
from meshtrace.loop_checks.data.batches import Parts, have_an_equal_part
from meshtrace.loop_checks.data.samplers import asks_for_its_process
from meshtrace.machine.tensors.loaders import Workers

#: So many batches of each of the first two workers are compared.
_ROUNDS = 2


class Duplicates:
    def __init__(self) -> None:
        self._seen = WeakKeyDictionary[Workers, tuple[list[Parts], list[Parts]]]()
        #: The line that has fetched them, and the number of workers.
        self.found: tuple[str | None, int] | None = None

    def wants(self, workers: Workers) -> bool:
        worker = workers.last
        if self.found or worker.info.num_workers < 2 or worker.number >= 2:
            return False
        return len(self._seen.setdefault(workers, ([], []))[worker.number]) < _ROUNDS

    def see(self, workers: Workers, parts: Parts) -> None:
        info, seen = workers.last.info, self._seen[workers]
        seen[workers.last.number].append(parts)
        pairs = list(zip(*seen, strict=False))
        may_share = info.is_known or asks_for_its_process(type(info.dataset))
        if len(pairs) == _ROUNDS and have_an_equal_part(pairs) and not may_share:
            self.found = (frames.own_line(), info.num_workers)
