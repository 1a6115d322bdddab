"""Finding the files of one attempt of a recorded job, which a launcher may have restarted."""

import re
from collections import defaultdict
from pathlib import Path

from meshtrace.records.headers import RESTART_FOLDER


def attempts(folder: Path) -> dict[int, list[Path]]:
    """Return the files of each attempt by its number of restarts, the earliest first."""
    found: dict[int, list[Path]] = defaultdict(list)
    for path in sorted(folder.rglob("rank-*.jsonl")):
        restart = re.fullmatch(RESTART_FOLDER.format(r"(\d{1,9})"), path.parent.name)
        found[int(restart[1]) if restart and path.parent != folder else 0].append(path)
    return dict(sorted(found.items()))
