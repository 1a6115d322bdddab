"""Tells a stream that goes through its data from one that draws each sample at random."""

from contextlib import suppress

from meshtrace._torch.generators import RandomState
from meshtrace.loop_checks.data.fetches import Fetches
from meshtrace.machine.tensors.loaders import Worker


def streams_with_a_place(fetches: Fetches) -> frozenset[int]:
    """Return the keys of those that give two different batches for the same random numbers.

    This uses up the batches, so it is only for a run that is about to be stopped.
    """
    found = set()
    for key, (fetcher, indices) in fetches.streams.items():
        is_a_workers, batches = type(fetcher) is Worker, []
        state = fetcher.random_state if is_a_workers else RandomState.now()
        with suppress(Exception):  # The stream may end, and its code is the user's.
            for _ in range(2):
                if is_a_workers:
                    fetcher.random_state = state
                else:
                    state.restore()
                batches.append(fetches.digests_of(fetcher.fetch(indices)))
            if batches[0] != batches[1]:
                found.add(key)
    return frozenset(found)
