"""What the fence adds to a call on a file, and to the import of a large package."""

import re
import statistics
import subprocess
import sys

from sizes import is_tiny

MEASURE = """
import os, sys, time, meshtrace, torch

def measure(mesh):
    start = time.perf_counter()
    from transformers import Trainer
    middle = time.perf_counter()
    for _ in range(10_000):
        os.stat(os.__file__)
    print("took", middle - start, (time.perf_counter() - middle) * 100, file=sys.stderr)
    return torch.ones, (1,)

for _ in range(int(sys.argv[1])):
    meshtrace.run(lambda mesh: measure(mesh) and None, {"dp": 1})
    meshtrace.trace(meshtrace.program({"dp": 1}, compile="manual")(measure), real=True)
"""

command = [sys.executable, "-c", MEASURE, "1" if is_tiny(__doc__) else "5"]
printed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
rows = [tuple(map(float, each)) for each in re.findall(r"took (\S+) (\S+)", printed)]
for column, (what, unit) in enumerate([("importing the Trainer", "s"), ("os.stat", "µs")]):
    outside, inside = (statistics.median(row[column] for row in rows[n::2]) for n in (0, 1))
    print(f"{what}: {inside:.2f} {unit} inside, {outside:.2f} outside: {inside / outside:.2f}")
