"""Tells when the batches of a shuffled epoch come again, with no shuffle in between."""

from meshtrace.loop_checks.data.batches import Shuffle

#: An epoch has come again once so many of its first batches have, in order.
_BATCHES_TO_A_CYCLE = 4


class Cycle:
    def __init__(self, shuffle: Shuffle) -> None:
        self.shuffle = shuffle
        #: The place of each batch so far, by its hash, and how many have come again.
        self._places: dict[int, int] = {}
        self._again = 0
        #: Once a batch has no hash, or has come twice and out of order, nothing can be told.
        self.is_in_doubt = False

    def is_repeated_by(self, batch: int | None) -> bool:
        length = len(self._places)
        if batch is None:
            self.is_in_doubt = True
        elif batch not in self._places and not self._again:
            self._places[batch] = length
        elif length > 1 and self._places.get(batch) == self._again % length:
            self._again += 1
        else:
            self.is_in_doubt = True
        return self._again == _BATCHES_TO_A_CYCLE
