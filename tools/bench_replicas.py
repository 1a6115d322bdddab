"""What following values, for replicas, branches and ties, adds to the trace of the Llama job.

Usage: python tools/bench_replicas.py [ROUNDS]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "tests/scripts/llama_8b.py"
#: The script runs in the rank, so it can take the observers' work away.
WITHOUT = """
from meshtrace.capture.provenance import deliveries, flow, weights
from meshtrace.loop_checks.replicas import ties

flow.Flow.follow = deliveries.Deliveries.follow = ties.Ties._look = lambda *args: None
weights.Weights.find = lambda *args: None
"""


def seconds(prelude, folder):
    Path(folder, "train.py").write_text(prelude + SCRIPT.read_text())
    launch = ["torchrun", "--nnodes=64", "--nproc-per-node=8", "train.py"]
    start = time.perf_counter()
    command = [sys.executable, "-m", "meshtrace", "trace", "--", *launch]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as folder:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 3
    pairs = [(seconds("", folder), seconds(WITHOUT, folder)) for _ in range(rounds)]
on, off = map(statistics.median, zip(*pairs, strict=True))
print(f"with {on:.1f} s, without {off:.1f} s: {on / off - 1:+.1%}")
