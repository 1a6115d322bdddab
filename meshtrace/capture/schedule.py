"""The schedule: every collective that the rank starts, and where it waits for it."""

from meshtrace.capture.events import CallStarted, Waited
from meshtrace.capture.stream import Observer
from meshtrace.ir.journal import JournalEntry


class ScheduleWriter(Observer):
    def on_call(self, event: CallStarted) -> None:
        for collective in event.collectives:
            self.stream.notes.journal.add(JournalEntry(call=collective))

    def on_wait(self, event: Waited) -> None:
        self.stream.notes.journal.add(JournalEntry(wait=event.index, started=event.started))
