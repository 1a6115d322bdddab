import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import meshtrace
from tests.builders import line_of

MESH = {"dp": 2, "tp": 2}


def healthy(mesh):
    return funcol.all_reduce(torch.tensor([dist.get_rank()]), "sum", mesh["tp"])


def test_results_come_by_rank():
    assert [int(total) for total in meshtrace.run(healthy, MESH)] == [1, 1, 5, 5]


def boom():
    raise ValueError("boom")


def abort(depth=90):
    if depth:  # faulthandler's dump of so many frames is more than a socket holds.
        abort(depth - 1)
    os.abort()


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(600)


FAULTS = [
    (boom, "rank-failed", "raised ValueError: boom", 'raise ValueError("boom")'),
    (abort, "rank-failed", "was killed by SIGABRT", "os.abort()"),
    (get_killed, "rank-failed", "was killed by SIGKILL", None),
    (hang, "rank-timeout", "did not finish within 4 s", "time.sleep(600)"),
]


@pytest.mark.parametrize(("fault", "code", "words", "line"), FAULTS)
def test_only_the_culprit_is_named(fault, code, words, line):
    def on_rank(mesh):
        if dist.get_rank() == 2:
            fault()
        total = healthy(mesh) + 1
        dist.all_reduce(total, async_op=True).wait()

    with pytest.raises(meshtrace.RankError) as error:
        meshtrace.run(on_rank, MESH, timeout=4 if fault is hang else 60)
    (finding,) = error.value.findings
    assert (finding.code, finding.ranks) == (code, (2,)) and f"rank 2 {words}" in finding.message
    assert line is None or line_of(finding.source) == line


@pytest.mark.parametrize(("skip", "seconds"), [("", 35), ("group-timeout", 1800)])
def test_subgroups_get_the_timeout(skip, seconds, monkeypatch):
    def on_rank(mesh):
        return mesh.get_group("tp")._get_backend(torch.device("cpu")).options._timeout.seconds

    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    assert meshtrace.run(on_rank, MESH, timeout=30) == [seconds] * 4


def test_a_mesh_too_large_is_refused():
    with pytest.raises(meshtrace.UsageError, match=r"512 real processes.*--mesh dp=2,tp=2"):
        meshtrace.run(healthy, {"dp": 64, "tp": 8})
