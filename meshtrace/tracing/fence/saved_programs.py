"""The files that a program writes with ``meshtrace.save``, which are kept after its run.

Exporting on a fake rank is what such a program is for. A job's are not kept, since there they would
replace the ones of a real run.
"""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from meshtrace.errors import UsageError
from meshtrace.ir.files import write_files
from meshtrace.machine.files.logs import Log
from meshtrace.machine.files.views import FileChange, View


def keep_saved_programs(teams: Iterable[View]) -> None:
    """Copy out of the scratch folder each saved program. It replaces only another such file."""
    for team in teams:
        logs = (team.changes(), *map(Log, team.members().read()))
        changes = (FileChange(*entry) for log in logs for entry in log.read())
        latest = {each.path: each.backing for each in sorted(changes, key=lambda each: each.time)}
        for path, backing in latest.items():
            if backing and backing.startswith(f"{team.folder}/") and _is_saved_program(backing):
                if os.path.lexists(path) and not _is_saved_program(path):
                    raise UsageError(
                        f"{path} is no saved program, so a trace does not replace it. Give "
                        "meshtrace.save another path."
                    )
                write_files({Path(path): Path(backing).read_bytes()})


def _is_saved_program(path: str) -> bool:
    if not os.path.isfile(path) or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "program.json" in archive.namelist()
