"""What finding modules, lines, causes and waste adds to the Llama trace, in CPU time of a rank."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from sizes import is_tiny, llama_programs

import meshtrace

#: The loader runs this file, so its ranks inherit the changes.
PROGRAM = """
import time
from contextlib import nullcontext
from llama import llama_8b_fsdp_tp
from meshtrace.capture import calls, causes, sites
from meshtrace.capture.capturing import Capture
from meshtrace.graph_checks.lints.waste import Waste
from meshtrace.tracing.rank import Rank

if not {attribute}:
    calls.cause_here = causes.cause_here = lambda op: None
    sites.Sites.here = lambda self: sites.Site()
    sites.Sites.marking_autograd_nodes = lambda self: nullcontext()
    add = Capture.add
    Capture.add = lambda self, new: (
        self.stream.stop_listening(new) if type(new) is Waste else add(self, new)
    )

def timed(rank, finish=Rank._own_result):
    print("seconds", time.process_time())
    return finish(rank)

Rank._own_result = timed
"""


def seconds(attribute, folder):
    program, saved = Path(folder, "timed.py"), Path(folder, "trace.json")
    program.write_text(PROGRAM.format(attribute=attribute))
    command = ["trace", f"{program}::llama_8b_fsdp_tp", "--ranks", "0", "-o", saved]
    done = subprocess.run(
        [sys.executable, "-m", "meshtrace", *command], cwd=folder, capture_output=True, text=True
    )
    assert saved.exists(), done.stderr
    calls = meshtrace.read_traces(saved)[0].collectives()
    assert len(calls) == (21 if tiny else 424) and all(
        bool(call.cause) == attribute for call in calls
    )
    return float(done.stderr.partition("seconds ")[2].split()[0])


tiny = is_tiny(__doc__)
with tempfile.TemporaryDirectory() as folder:
    llama_programs(folder, tiny=tiny)
    pairs = [(seconds(True, folder), seconds(False, folder)) for _ in range(1 if tiny else 3)]
on, off = map(statistics.median, zip(*pairs, strict=True))
print(f"with attribution {on:.2f} s, without {off:.2f} s: {on / off - 1:+.1%}")
