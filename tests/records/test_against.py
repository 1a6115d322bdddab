"""`--against` finds the step and the line among calls that each backend numbers in its own way."""

import pytest

import meshtrace
from meshtrace.records.flight.merging import merge_dumps
from tests.records.simulated_dumps import write_dumps

JOB = """
    def x(size):
        return torch.ones(size, device="cuda")
    optimizer = torch.optim.SGD([weight := x(1).requires_grad_()])
    for _ in range(99):
        weight.sum().backward()
        dist.all_gather([x(1), x(2), x(3)], x(rank + 1))
        with dist._coalescing_manager():
            dist.broadcast(x(4), 0), dist.broadcast(x(5), 0)
        ring = [dist.P2POp(dist.isend, x(8), (rank + 1) % 3), dist.P2POp(dist.irecv, x(8), (rank - 1) % 3)]
        [work.wait() for work in dist.batch_isend_irecv(ring)]
        dist.all_reduce(weight.grad)
        optimizer.step()
"""
LINES = [26, 28, 30, 31]


def step_of(rank):
    return [
        ("0", "all_gather", (1, 2, 3)),
        ("0", "coalesced", (4, 5)),
        ("0", "batch", [("send", (rank + 1) % 3), ("recv", (rank - 1) % 3)]),
        ("0", "all_reduce", 1),
    ]


@pytest.mark.extra
@pytest.mark.traces
def test_the_step_and_the_line_of_each_kind_of_call(script, tmp_path):
    script(JOB)
    trace = meshtrace.trace(meshtrace.job("torchrun --nproc-per-node 3 train.py", cwd=tmp_path))
    for backend, keep in (("nccl", None), ("nccl", 51), ("nccl2", None), ("nccl2", 50)):
        for place, line in enumerate(LINES):
            schedules = {rank: step_of(rank) * 19 + step_of(rank)[: place + 1] for rank in range(3)}
            del schedules[1][-1]
            folder = tmp_path / f"{backend}-{keep}-{place}"
            write_dumps(folder, schedules, {"0": [0, 1, 2]}, backend=backend, keep=keep)
            finding = merge_dumps(folder, trace, print)[1][0].finding()
            chain = finding.message.partition("The chain of waits")[2]
            assert finding.culprits == (1,) and finding.source == f"train.py:{line}", folder
            assert "step 20 " in chain, folder
