"""Times `meshtrace merge` on the dumps of a simulated hang: 4,096 ranks of 2,000 entries."""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from sizes import is_tiny

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.records.simulated_dumps import NAMES, dump_of, grid, schedule_of

ENTRIES, CULPRIT = 2000, 13
CALLS = [(1 + n % 2, NAMES[n % 3], 1024 << n % 5) for n in range(ENTRIES - 1)] + [(0, NAMES[0], 1)]
FRAMES = [{"name": f"f{n}", "filename": f"/job/part{n}.py", "line": n} for n in range(20)]


def write(folder: Path, ranks: int) -> None:
    groups = grid(ranks // 8, 8)
    for rank in range(ranks):
        schedule = schedule_of(rank, groups, CALLS[: -1 if rank == CULPRIT else None])
        dump = dump_of(rank, schedule, ENTRIES - 1, groups)
        for entry in dump["entries"]:
            entry["frames"] = FRAMES
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump, protocol=2))


def merge(folder: Path) -> tuple[float, int]:
    """The seconds, and the peak of all its processes' memory together."""
    start, peak, result = time.perf_counter(), 0, folder / "merged.json"
    command = [sys.executable, "-m", "meshtrace", "merge", folder, "-o", result]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)
    assert json.loads(result.read_text())["findings"][0]["culprits"] == [CULPRIT]
    return time.perf_counter() - start, peak


if __name__ == "__main__":
    for ranks in (16,) if is_tiny(__doc__) else (512, 4096):
        with tempfile.TemporaryDirectory() as name:
            write(Path(name), ranks)
            seconds, peak = merge(Path(name))
        print(f"{ranks:>5} ranks  {seconds:6.1f} s  {peak >> 20} MB")
