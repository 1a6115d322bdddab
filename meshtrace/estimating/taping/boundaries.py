"""Where a tape's steps end. Each runs from one update to the next, and so holds the whole loop."""

from meshtrace.estimating.taping.tape import Boundary
from meshtrace.estimating.taping.writer import Writer


class Boundaries:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._entries = writer, writer.entries
        #: Where the open step's last optimizer has returned.
        self._update: int | None = None
        self._is_updated_by_hand = False
        #: Where each pass through the model starts, for a job that makes no update.
        self._passes: list[int] = []

    def see_update(self) -> None:
        if self._writer.is_timed:
            self._update = len(self._entries)

    def see_hand_update(self) -> None:
        """An update by hand is seen when it begins, and lasts until the next step."""
        self._is_updated_by_hand = True

    def see_pass(self) -> None:
        self._passes.append(len(self._entries))

    def start_step(self) -> None:
        self._close()
        if not self._writer.is_timed:
            self._writer.is_timed, self._writer.is_set_up, self._writer.launch = True, False, 0.0
            self.end_step()

    def end_step(self) -> None:
        self._entries.append(Boundary())

    def _close(self) -> None:
        if self._is_updated_by_hand:
            self._update, self._is_updated_by_hand = len(self._entries), False
        if self._update is not None:
            self._entries.insert(self._update, Boundary())
            self._update = None

    def finish(self, passes: int | None) -> int:
        """Return how many entries there are up to the end of the last step, or 0 without one.

        With ``passes``, that many passes through the model stand for the steps.
        """
        self._close()
        if passes and self._writer.is_timed:
            for end in reversed([*self._passes[1:], len(self._entries)][:passes]):
                self._entries.insert(end, Boundary())
        ends = [index for index, entry in enumerate(self._entries) if type(entry) is Boundary]
        return ends[-1] + 1 if len(ends) > 1 else 0
