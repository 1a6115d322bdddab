"""Tells what a job's traced steps have shown, while its ranks are still at work."""

from meshtrace.api.reviewing import review
from meshtrace.api.settings import Settings
from meshtrace.ir.words import plural
from meshtrace.tracing.notes import print_note
from meshtrace.tracing.results import Run

#: Later steps may still show that these are no fault.
_SETTLED_LATER = ("untrained", "memory-grows")
_MAX_FINDINGS = 5


class Previews:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._said = settings, set[str]()

    def show(self, run: Run, doing: str) -> None:
        """Print what is new since the last time."""
        trace = review(run, self._settings.policies_for(run.trace.policy))
        found = [each for each in trace.findings if each.code not in _SETTLED_LATER]
        calls = plural(max(len(each.of_step()) for each in trace.schedules), "collective")
        verdict = "an error" if trace.errors else "no error so far"
        lines = [f"{trace.program} has {calls} a step, and {verdict}. Now {doing}."]
        lines += (f"{e.code}  {e.message.splitlines()[0]}" for e in found[:_MAX_FINDINGS])
        for line in (each for each in lines if each not in self._said):
            self._said.add(line)
            print_note(line)
