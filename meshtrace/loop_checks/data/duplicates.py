"""Tells when the workers of a DataLoader give the same batches, as each reads a whole stream."""

from weakref import WeakKeyDictionary

from meshtrace._torch import frames
from meshtrace.loop_checks.data.batches import Parts, have_an_equal_part
from meshtrace.machine.tensors.loaders import Workers

#: So many batches of each of the first two workers are compared.
_ROUNDS = 2


class Duplicates:
    def __init__(self) -> None:
        self._seen = WeakKeyDictionary[Workers, tuple[list[Parts], list[Parts]]]()
        #: The line that has fetched them, and the number of workers.
        self.found: tuple[str | None, int] | None = None

    def wants(self, workers: Workers) -> bool:
        info = workers.last.info
        if self.found or info.num_workers < 2 or info.id >= 2:
            return False
        return len(self._seen.setdefault(workers, ([], []))[info.id]) < _ROUNDS

    def see(self, workers: Workers, parts: Parts) -> None:
        worker, seen = workers.last, self._seen[workers]
        seen[worker.info.id].append(parts)
        pairs = list(zip(*seen, strict=False))
        if len(pairs) == _ROUNDS and have_an_equal_part(pairs) and not worker.is_known:
            self.found = (frames.own_line(), worker.info.num_workers)
