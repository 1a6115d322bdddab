"""Run the probes of this folder on a real GPU, and write their answers into a folder.

It needs torch, expecttest and transformers, and not meshtrace. compare.py reads the answers.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from jobs import JOBS

FOLDER = Path(__file__).parent
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29511",
    "NCCL_SOCKET_IFNAME": "lo",
}
WORKERS, MOST_RESTARTS = min(os.cpu_count() or 1, 16), 12


def output_of(script: str, *arguments: object) -> tuple[list[list[object]], bool]:
    """Return a probe's answers, and whether it came to its end."""
    command = [sys.executable, FOLDER / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_RANK)
    if done.returncode:
        print(script, *arguments, "stopped:", done.stderr[-400:], file=sys.stderr, flush=True)
    lines = (line for line in done.stdout.splitlines() if line.startswith('["'))
    return list(map(json.loads, lines)), not done.returncode


def share_of_ops(share: int) -> list[list[object]]:
    """A call that fails inside a kernel ends its process. The next one starts behind that call."""
    answers: list[list[object]] = []
    for lost in range(MOST_RESTARTS):
        more, has_ended = output_of(
            "ops.py", "--share", share, WORKERS, "--skip", len(answers) + lost
        )
        answers += more
        if has_ended:
            break
    return answers


def answers_of(probe: str) -> list[list[object]]:
    if probe == "ops":
        with ThreadPoolExecutor(WORKERS) as pool:
            return sorted(
                each for share in pool.map(share_of_ops, range(WORKERS)) for each in share
            )
    if probe == "jobs":
        return [each for name in JOBS for each in output_of("jobs.py", name, "--measure")[0]]
    return output_of(f"{probe}.py")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("probes", nargs="*", default=["calls", "layers", "jobs", "ops"])
    options = parser.parse_args()
    for probe in options.probes:
        answers = dict(answers_of(probe))  # type: ignore[arg-type]
        text = json.dumps({"torch": torch.__version__, "answers": answers}, indent=0)
        (options.folder / f"{probe}.json.xz").write_bytes(lzma.compress(text.encode()))
        print(f"{probe}: {len(answers):,} answers", flush=True)


if __name__ == "__main__":
    main()
