"""An overlay for real ranks, each of which sees at once what any other does to a file."""

import json
import os
from collections.abc import Iterable

from meshtrace.simulation.files.overlay import Overlay, Place
from meshtrace.simulation.linking.letters import FileChange


class SharedOverlay(Overlay):
    """All append their changes to one log, and read on in it before they look a path up."""

    def __init__(self, folder: str, open_folders: Iterable[str]) -> None:
        super().__init__(folder, open_folders)
        path = os.path.join(folder, "changes.jsonl")
        self._log, self._read = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), 0

    @property
    def is_untouched(self) -> bool:
        self._catch_up()
        return super().is_untouched

    def find(self, path: str, *, follow: bool = True) -> Place:
        self._catch_up()
        return super().find(path, follow=follow)

    def _set(self, path: str, backing: str | None) -> None:
        super()._set(path, backing)
        for change in self.take_changes():
            os.write(self._log, f"{json.dumps(change)}\n".encode())

    def _catch_up(self) -> None:
        with self._lock:
            news = os.pread(self._log, os.fstat(self._log).st_size - self._read, self._read)
            whole = news[: news.rfind(b"\n") + 1]
            self._read += len(whole)
            self.apply(FileChange(*json.loads(line)) for line in whole.splitlines())
