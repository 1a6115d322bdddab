"""Runs scripts on real gloo ranks without meshtrace, and lists their calls with torch's profiler.

It reads `{name: [ranks, script, argument, ...]}` as JSON, and prints each rank's calls.
"""

import json
import math
import os
import runpy
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch._dynamo  # Every rank would import it.

KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "scatter": "scatter",
    "gather": "gather",
    "reduce": "reduce",
    "send": "send",
    "recv": "recv",
}
IN_PLACE = ("all_reduce", "broadcast", "send", "recv")
PICKLES = set()


def describe(event):
    """Its kind, and for a call that works in place on no pickle the number of its elements."""
    kind = next(KINDS[part] for part in KINDS if part in event.name())
    if kind not in IN_PLACE or event.start_ns() in PICKLES:
        return kind
    return f"{kind} {sum(map(math.prod, event.structured_input_shapes()[0]))}"


def run_rank(words, result):
    sys.argv[:], sys.path[0] = words, os.path.dirname(words[0])
    torch.set_num_threads(1)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        kept_alive = runpy.run_path(words[0], run_name="__main__")  # noqa: F841
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    for event in events:  # A profile has no dtypes for a list of tensors, but gloo's own event has.
        if event.name().startswith("c10d::"):
            start = event.start_ns()
        elif event.name().startswith("gloo:") and "unsigned char" in event.dtypes():
            PICKLES.add(start)
    calls = [describe(event) for event in events if event.name().startswith("c10d::")]
    result.write_text(json.dumps(calls))
    os._exit(0)


def run_job(ranks, *words):
    with tempfile.TemporaryDirectory() as folder, socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port, children = spare.getsockname()[1], []
        spare.close()
        for rank in range(ranks):
            if child := os.fork():
                children.append(child)
                continue
            os.chdir(folder)
            os.dup2(2, 1)
            sizes = {"RANK": rank, "WORLD_SIZE": ranks}
            os.environ.update({f"{a}{k}": str(v) for k, v in sizes.items() for a in ("", "LOCAL_")})
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GROUP_RANK="0")
            os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="none")
            os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="1")
            try:
                run_rank(words, Path(folder, f"{rank}.calls"))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if any([os.waitpid(child, 0)[1] for child in children]):  # noqa: C419
            return None
        return [json.loads(Path(folder, f"{rank}.calls").read_text()) for rank in range(ranks)]


if __name__ == "__main__":
    print(json.dumps({name: run_job(*job) for name, job in json.load(sys.stdin).items()}))
