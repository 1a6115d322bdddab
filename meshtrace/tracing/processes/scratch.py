"""The caller's side of the fence for one loader: its views, its refusals and its clean-up."""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping

from meshtrace.machine.files.caches import Caches, keep_new_files
from meshtrace.machine.files.refusals import Refusal, cause_among, refusal_log
from meshtrace.machine.files.views import FileChange, View
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.fence.gatekeeper import remove_folder
from meshtrace.tracing.fence.variables import hub_settings
from meshtrace.tracing.notes import print_note

_MAX_NOTES = 5
_ABOUT_A_NAME = re.compile(r"(?i)resol(ve|ution)|addrinfo|gai ?error|herror|\bdns\b")


class Scratch:
    def __init__(
        self,
        root: str,
        variables: Mapping[str, str],
        *,
        network: bool,
        parent: View | None = None,
        is_launching: bool = False,
    ) -> None:
        """``variables`` are those of the user's code, and ``parent`` is a warm server's view."""
        self._caches = Caches.of(variables).apart_from(os.getcwd())
        self.view = View.for_new_run(
            root,
            parent,
            caches=self._caches,
            hub=hub_settings(variables),
            network=network,
            is_launching=is_launching,
        )
        self._log = refusal_log(root, from_now=True)
        self._refusals: list[Refusal] = []
        self._has_blamed = False

    def _refusals_so_far(self) -> list[Refusal]:
        new = itertools.starmap(Refusal, self._log.read())
        self._refusals += (
            r for r in new if not r.folder or r.folder.startswith(f"{self.view.run}/")
        )
        return self._refusals

    def judged(self, failure: Failure, view: View, active_since: int) -> Failure:
        """Return a rank's failure, with the kind ``fenced`` if a refusal may have caused it.

        A script may catch a refusal and go on. An error that torch raises, or one in a later step,
        is then the script's own, unless it is a time-out or a failed connection, read or write.
        """
        is_open_ended = failure.is_about_io or failure.kind == "timed out"
        if (
            failure.kind == "lacks"
            or failure.peer_is_gone
            or (failure.internals and not is_open_ended)
        ):
            return failure
        folders = ("", view.folder, self.view.folder)
        refusals = [each for each in self._refusals_so_far() if each.folder in folders]
        if not _ABOUT_A_NAME.search(failure.cause):
            refusals = [each for each in refusals if not each.may_be_torchs]
        if failure.cause.startswith("FileNotFoundError"):  # Only a subprocess fails unnoticed.
            refusals = [each for each in refusals if each.command or each.time >= active_since]
        cause = cause_among(refusals, failure.source, 0 if is_open_ended else active_since)
        if cause is None:
            return failure
        self._has_blamed = True
        how = {"died": "The process", "timed out": "The rank then timed out after"}.get(
            failure.kind
        )
        where = f" at {failure.source}" if failure.source else ""
        lines = [
            cause.describe(failure.source),
            f"  {how or f'It then stopped{where}:'} {failure.cause.removeprefix('KeepsTrying: ')}",
            *(f"    {line}" for line in failure.detail if failure.source != cause.source),
            f"  {cause.advice}",
        ]
        return dataclasses.replace(failure, kind="fenced", cause="\n".join(lines))

    def print_notes(self, label: str) -> None:
        """Say what was refused without stopping a rank, since the trace may lack what followed."""
        refusals = (each for each in self._refusals_so_far() if not each.may_be_torchs)
        refusals = (each for each in refusals if each.reason != "no server")
        notes = {each.describe(): each.advice for each in refusals}
        for text, advice in () if self._has_blamed else list(notes.items())[:_MAX_NOTES]:
            print_note(f"{label} {text}, which the fence refused. {advice}")

    def fill_caches(self) -> None:
        changes = itertools.starmap(FileChange, self.view.cache_changes().read())
        keep_new_files(changes, self._caches, self.view.run)

    def close(self) -> None:
        try:
            self.fill_caches()
        finally:
            remove_folder(self.view.run)
