"""A trace under Inductor against one under aot_eager, as whole processes."""

import statistics
import subprocess
import sys
import time

from sizes import ROOT, is_tiny

TARGETS = ["examples/basics.py::tp_mlp", "examples/llama.py::llama_8b_fsdp_tp"]


def seconds(target, backend):
    command = [sys.executable, "-m", "meshtrace", "trace", target, "--backend", backend]
    start = time.perf_counter()
    subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    return time.perf_counter() - start


tiny = is_tiny(__doc__)
for target in TARGETS[:1] if tiny else TARGETS:
    pairs = [
        (seconds(target, "inductor"), seconds(target, "aot_eager")) for _ in range(1 if tiny else 3)
    ]
    after, before = map(statistics.median, zip(*pairs, strict=True))
    print(f"{target}: {after:.1f} s / {before:.1f} s = {after / before:.2f}")
