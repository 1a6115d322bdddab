"""Whole-process wall time of meshtrace beside tools/handwritten.py, and how it scales."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from sizes import ROOT, is_tiny, llama_programs

SHAPES_405B = {
    "layers=32": "layers=126",
    "=4096": "=16384",
    "=14336": "=53248",
    "heads=32": "heads=128",
}
SMALL = """
@meshtrace.program(mesh={{"dp": 2, "tp": 2}})
def small_{0}(mesh):
    return parallel_mlp(mesh["tp"]), (torch.randn({0} + 2, 8, requires_grad=True),)
"""
PAIRS = [
    ("job", "script, whole"),
    ("job under --watch", "script, whole"),
    ("default", "script, whole"),
    ("a later trace()", "script, whole"),
    ("--compile whole", "script, whole"),
    ("job to step 1,000", "job"),
    ("--ranks 0", "script, blocks"),
    ("126 layers at 405B", "default"),
    ("world of 8,192", "default"),
    ("20 small programs", "one"),
    ("one under --watch", "one"),
]
TWICE = """
import sys, time
sys.path.insert(0, sys.argv[1])
import meshtrace
from llama import llama_8b_tp
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    assert not meshtrace.trace(llama_8b_tp).errors
    print(time.perf_counter() - start)
"""


def run(*arguments):
    """Seconds, and the peak memory of any one process in MB (Linux only)."""
    start, peak, sessions = time.perf_counter(), 0, set()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, **quiet) as process:
        while process.poll() is None:
            peak = max(peak, peak_of(process.pid, sessions))
            time.sleep(0.05)
    assert process.returncode == 0, arguments
    return time.perf_counter() - start, peak


def peak_of(pid, sessions):
    """A server's forks may leave their parent, and still share its session."""
    peak = 0
    for each in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            session = os.getsid(each)
            if not session or (session == os.getsid(0) and each != pid):
                continue
            status = Path(f"/proc/{each}/status").read_text()
            sessions |= {session} if f"PPid:\t{pid}\n" in status else set()
            if each == pid or session in sessions:
                peak = max(peak, int(status.split("VmHWM:")[1].split()[0]) // 1024)
    return peak


def later_traces(folder):
    command = [sys.executable, "-c", TWICE, folder, "2" if tiny else "3"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    return median(map(float, done.stdout.split()[1:])), 0


def answer_to_a_save(file, *target):
    """From the write until the watch says that it waits again."""
    command, times = [sys.executable, "-m", "meshtrace", "trace", "--watch", *map(str, target)], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=file.parent, **pipes) as watch:
        for _ in range(2):
            start = time.perf_counter()
            file.write_text(file.read_text() + "\n")
            next(line for line in watch.stdout if line.startswith("watching"))
            times.append(time.perf_counter() - start)
            time.sleep(1)
        watch.terminate()  # A shell's background job ignores SIGINT.
    return times[-1], 0


def medians(commands, rounds):
    """Commands take turns, so that a slow minute on the machine hits them alike."""
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append(command() if callable(command) else run(*command))
    return {name: (median(t for t, _ in r), max(mb for _, mb in r)) for name, r in runs.items()}


def show(results, mine, other):
    (ours, peak), (theirs, _) = results[mine], results[other]
    times = f"{ours:5.1f} s / {theirs:5.1f} s = {ours / theirs:.2f}"
    print(f"{mine + ' / ' + other:<42}{times}" + f", {peak} MB" * bool(peak), flush=True)


tiny = is_tiny(__doc__)
with tempfile.TemporaryDirectory() as folder:
    programs = llama_programs(folder, tiny=tiny)
    deep = programs.read_text()
    for old, new in SHAPES_405B.items():
        deep = deep.replace(old, new)
    Path(folder, "deep.py").write_text(deep)
    head = (ROOT / "examples/basics.py").read_text().partition("@meshtrace")[0]
    one, many = Path(folder, "one.py"), Path(folder, "many.py")
    for file, count in ((one, 1), (many, 20)):
        file.write_text(head + "".join(map(SMALL.format, range(count))))
    job, long_job = Path(folder, "train.py"), Path(folder, "long.py")
    job.write_text((ROOT / "tests/scripts/llama_8b.py").read_text())
    long_job.write_text(job.read_text().replace("range(8)", "range(10**5)"))

    llama = f"{programs}::llama_8b_tp"
    launch = ("--", "torchrun", "--nnodes=64", "--nproc-per-node=8")
    three_steps = ("--until=0", *launch, job)
    if tiny:
        three_steps = ("--until=0", "--", "torchrun", "--nproc-per-node=1", job, "--small")
    trace = ("-m", "meshtrace", "trace")
    check = ("-m", "meshtrace", "check", "--update", "--golden-dir", folder)
    commands = {
        "script, whole": ("tools/handwritten.py", "whole", folder),
        "default": (*trace, llama),
        "a later trace()": lambda: later_traces(folder),
        "job under --watch": lambda: answer_to_a_save(job, *three_steps),
        "one": (*check, one),
    }
    # These only give other sizes to the commands above.
    commands |= (
        {}
        if tiny
        else {
            "job": (*trace, *three_steps),
            "job to step 1,000": (*trace, *launch, long_job),
            "--compile whole": (*trace, llama, "--ranks", 0, "--compile", "whole"),
            "--ranks 0": (*trace, llama, "--ranks", 0),
            "script, blocks": ("tools/handwritten.py", "blocks", folder),
            "126 layers at 405B": (*trace, f"{folder}/deep.py::llama_8b_tp"),
            "world of 8,192": (*trace, llama, "--mesh", "dp=1024"),
            "20 small programs": (*check, many),
            "one under --watch": lambda: answer_to_a_save(one, one),
        }
    )
    results = medians(commands, 1 if tiny else 3)
    for mine, other in PAIRS:
        if mine in results:
            show(results, mine, other)
