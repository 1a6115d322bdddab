"""What the checks of the training loop add to three steps of the Llama job."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sizes import ROOT, is_tiny

#: The script runs in the rank, so a prelude can take an observer's work away.
PRELUDES = {
    "all checks": "",
    "trying other values": """
from meshtrace.loop_checks.branches.observer import Branches

Branches._is_on = False
""",
    "following values, for replicas, branches and ties": """
from meshtrace.capture.provenance import deliveries, flow, weights
from meshtrace.loop_checks.replicas import ties

flow.Flow.follow = deliveries.Deliveries.follow = ties.Ties._look = lambda *args: None
weights.Weights.find = lambda *args: None
""",
}


def seconds(prelude: str, folder: str) -> float:
    script = (ROOT / "tests/scripts/llama_8b.py").read_text()
    Path(folder, "train.py").write_text(script.replace("\nparser = ", f"{prelude}\nparser = "))
    size = ["--nproc-per-node=1", "train.py", "--small"]
    size = size if tiny else ["--nnodes=64", "--nproc-per-node=8", "train.py"]
    command = [sys.executable, "-m", "meshtrace", "trace", "--until=0", "--", "torchrun", *size]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - start


tiny = is_tiny(__doc__)
with tempfile.TemporaryDirectory() as folder:
    rounds = [
        [seconds(each, folder) for each in PRELUDES.values()] for _ in range(1 if tiny else 3)
    ]
whole, *others = map(statistics.median, zip(*rounds, strict=True))
for name, without in zip(list(PRELUDES)[1:], others, strict=True):
    print(f"{name}: {whole:.1f} s with, {without:.1f} s without = {whole / without:.2f}")
