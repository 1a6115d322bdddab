"""Whole-process wall time of meshtrace beside tools/handwritten.py, and how it scales.

Usage: python tools/bench_trace.py [--no-whole]. Leaving out whole-model compiles saves minutes.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
LLAMA = "examples/llama.py::llama_8b_tp"
JOB = "tests/scripts/llama_8b.py"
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
TWICE = """
import sys, time
sys.path.insert(0, "examples")
import meshtrace
from llama import llama_8b_tp
for _ in range(3):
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


def later_traces():
    done = subprocess.run([sys.executable, "-c", TWICE], cwd=ROOT, capture_output=True, check=True)
    return median(map(float, done.stdout.split()[1:])), 0


def answer_to_a_save(file):
    """From the write until the watch says that it waits again."""
    command, times = [sys.executable, "-m", "meshtrace", "trace", "--watch", file], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=file.parent, **pipes) as watch:
        for _ in range(6):
            start = time.perf_counter()
            file.write_text(file.read_text() + "\n")
            next(line for line in watch.stdout if line.startswith("watching"))
            times.append(time.perf_counter() - start)
            time.sleep(1)
        watch.terminate()  # A shell's background job ignores SIGINT.
    return median(times[1:])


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


with tempfile.TemporaryDirectory() as folder:
    deep = (ROOT / "examples/llama.py").read_text()
    for old, new in SHAPES_405B.items():
        deep = deep.replace(old, new)
    Path(folder, "deep.py").write_text(deep)
    head = (ROOT / "examples/basics.py").read_text().partition("@meshtrace")[0]
    for count in (1, 20):
        Path(folder, f"small{count}.py").write_text(head + "".join(map(SMALL.format, range(count))))

    Path(folder, "long.py").write_text((ROOT / JOB).read_text().replace("range(8)", "range(10**5)"))

    launch = ("--", "torchrun", "--nnodes=64", "--nproc-per-node=8")
    trace = ("-m", "meshtrace", "trace")
    check = ("-m", "meshtrace", "check", "--update", "--golden-dir", folder)
    quick = {
        "default": (*trace, LLAMA),
        "--ranks 0": (*trace, LLAMA, "--ranks", 0),
        "script, blocks": ("tools/handwritten.py", "blocks"),
        "126 layers at 405B": (*trace, f"{folder}/deep.py::llama_8b_tp"),
        "world of 8,192": (*trace, LLAMA, "--mesh", "dp=1024"),
        "job": (*trace, "--until", 0, *launch, JOB),
        "job to step 1,000": (*trace, *launch, f"{folder}/long.py"),
        "20 small programs": (*check, f"{folder}/small20.py"),
        "one": (*check, f"{folder}/small1.py"),
        "a later trace()": later_traces,
    }
    slow = {
        "script, whole": ("tools/handwritten.py", "whole"),
        "--compile whole": (*trace, LLAMA, "--ranks", 0, "--compile", "whole"),
    }
    results = medians(quick if "--no-whole" in sys.argv else quick | slow, 3)
    print(f"--watch answers a save in {answer_to_a_save(Path(folder, 'small1.py')):.2f} s")
    show(results, "--ranks 0", "script, blocks")
    show(results, "126 layers at 405B", "default")
    show(results, "world of 8,192", "default")
    show(results, "job to step 1,000", "job")
    show(results, "20 small programs", "one")
    if "script, whole" in results:
        show(results, "default", "script, whole")
        show(results, "a later trace()", "script, whole")
        show(results, "job", "script, whole")
        show(results, "--compile whole", "script, whole")
