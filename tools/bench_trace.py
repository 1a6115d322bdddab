"""Whole-process wall time of meshtrace beside tools/handwritten.py, and how it scales.

Usage: python tools/bench_trace.py [--no-whole]. Leaving out whole-model compiles saves minutes.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
LLAMA = "examples/llama.py::llama_8b_tp"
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


def run(*arguments):
    """Seconds, and the peak memory of any one process in MB (Linux only)."""
    start, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, **quiet) as process:
        while process.poll() is None:
            peak = max(peak, peak_below(process.pid))
            time.sleep(0.05)
    assert process.returncode == 0, arguments
    return time.perf_counter() - start, peak


def peak_below(pid):
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return max([int(status.split("VmHWM:")[1].split()[0]) // 1024, *map(peak_below, children)])
    except (OSError, IndexError):
        return 0


def ours(*arguments):
    return run("-m", "meshtrace", *arguments)


def show(name, mine, other, target):
    times = f"{mine[0]:5.1f} s / {other[0]:5.1f} s = {mine[0] / other[0]:.2f} (at most {target})"
    print(f"{name:<38}{times}, {mine[1]} MB", flush=True)


with tempfile.TemporaryDirectory() as folder:
    deep = (ROOT / "examples/llama.py").read_text()
    for old, new in SHAPES_405B.items():
        deep = deep.replace(old, new)
    Path(folder, "deep.py").write_text(deep)
    head = (ROOT / "examples/basics.py").read_text().partition("@meshtrace")[0]
    for count in (1, 20):
        Path(folder, f"small{count}.py").write_text(head + "".join(map(SMALL.format, range(count))))

    default = ours("trace", LLAMA)
    show(
        "--ranks 0 / script, blocks",
        ours("trace", LLAMA, "--ranks", 0),
        run("tools/handwritten.py", "blocks"),
        0.85,
    )
    show(
        "126 layers at 405B / 32 layers",
        ours("trace", f"{folder}/deep.py::llama_8b_tp"),
        default,
        1.3,
    )
    show("world of 8,192 / 512", ours("trace", LLAMA, "--mesh", "dp=1024"), default, 1.2)
    many, one = (
        ours("check", f"{folder}/small{n}.py", "--update", "--golden-dir", folder) for n in (20, 1)
    )
    show("20 small programs / 1", many, one, 3)
    if "--no-whole" not in sys.argv:
        whole = run("tools/handwritten.py", "whole")
        show("default options / script, whole", default, whole, 0.2)
        show(
            "--compile whole / script, whole",
            ours("trace", LLAMA, "--ranks", 0, "--compile", "whole"),
            whole,
            0.8,
        )
