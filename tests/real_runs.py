"""Holding the traces of scripts against their runs on gloo."""

import json
import re
import subprocess
import sys
from pathlib import Path

import meshtrace

SCRIPTS = Path(__file__).parent / "scripts"


def job_of(ranks, script, *arguments, **options):
    return meshtrace.job(
        ["torchrun", f"--nproc-per-node={ranks}", SCRIPTS / script, *arguments], **options
    )


def for_the_cpu(path):
    """Rewrite what the `script` fixture has written, so that it runs on gloo."""
    text = path.read_text().replace('"nccl"', '"gloo"').replace("torch.cuda.set_device", "")
    path.write_text(re.sub(r"\.cuda\(\)|, device=.cuda.", "", text))
    return path


def on_gloo(jobs):
    """Each rank's calls, for `{name: (ranks, script, argument, ...)}`."""
    given = {name: [n, str(SCRIPTS / script), *rest] for name, (n, script, *rest) in jobs.items()}
    command = [sys.executable, Path(__file__).with_name("on_gloo.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))


def as_gloo_lists_it(trace):
    def described(call):
        size = sum(tensor.numel for tensor in call.inputs or call.outputs)
        is_sized = call.kind in ("all_reduce", "broadcast", "send", "recv")
        is_pickle = is_sized and (call.inputs or call.outputs)[0].dtype == "uint8"
        return f"{call.kind} {size}" if is_sized and not is_pickle else call.kind

    return [[*map(described, trace.collectives(rank=n, step="all"))] for n in trace.traced_ranks]
