"""Tells a stream that goes through its data from one that draws each sample at random."""

import threading
from contextlib import suppress

from meshtrace._torch.generators import RandomState
from meshtrace.loop_checks.data.digests import Digest, tensors_of
from meshtrace.loop_checks.resume.fetches import AllFetches, Reading
from meshtrace.machine.tensors.loaders import Workers

#: A stream may wait for good for what the loop would give it.
_SECONDS = 5.0


def streams_with_a_place(fetches: AllFetches) -> frozenset[int]:
    """Return the keys of those that give two different batches for the same random numbers.

    This uses up batches, so it is only for a run whose compared steps are over.
    """
    found = set[int]()

    def probe(key: int, reading: Reading) -> None:
        with suppress(Exception), reading.lock:  # The stream may end, and its code is the user's.
            if _moves_on(reading, fetches.digest):
                found.add(key)

    for key, reading in list(fetches.streams.items()):
        if reading.has_drawn:
            (thread := threading.Thread(target=probe, args=(key, reading), daemon=True)).start()
            thread.join(_SECONDS)
            reading.is_stuck = thread.is_alive()
        else:
            found.add(key)
    return frozenset(found)


def _moves_on(reading: Reading, digest: Digest) -> bool:
    worker = reading.fetcher.last if type(reading.fetcher) is Workers else None
    state, batches = worker.random_state if worker else RandomState.now(), []
    for _ in range(2):
        if worker:
            worker.random_state = state
        else:
            state.restore()
        batch = (worker or reading.fetcher).fetch(reading.indices)
        batches.append(list(map(digest, tensors_of(batch))))
    return batches[0] != batches[1]
