"""Which NCCL backend a job's groups get, and what making their communicators needs."""

import pytest
import torch

from meshtrace._torch import nccl
from meshtrace._torch.version import torch_version
from tests.builders import codes

pytestmark = pytest.mark.long
#: From this release, a group has its communicator from the start.
ALWAYS_EAGER = torch_version() >= (2, 15)


class Lazily:
    lazy_init = True


@pytest.mark.parametrize(
    ("minor", "name", "wish", "options", "unbound", "bound"),
    [
        (13, "nccl", "1", None, "nccl", "nccl-eager"),
        (14, "nccl", "", None, "nccl", "nccl-eager"),
        (14, "nccl", "1", None, "nccl-shared", "nccl-eager"),
        (14, "nccl2", "", None, "nccl-shared", "nccl-eager"),
        (14, "nccl-lazy", "", None, "nccl", "nccl-eager-pairs"),
        (15, "nccl", "", None, "nccl-eager", "nccl-eager"),
        (15, "nccl", "0", None, "nccl", "nccl-eager"),
        (15, "nccl-legacy", "1", None, "nccl", "nccl-eager"),
        (15, "nccl", "", Lazily, "nccl-shared", "nccl-shared"),
        (16, "nccl", "0", None, "nccl-eager", "nccl-eager"),
        (16, "nccl-lazy", "", None, "nccl-eager-pairs", "nccl-eager-pairs"),
    ],
)
def test_the_rules_of_each_release(monkeypatch, minor, name, wish, options, unbound, bound):
    monkeypatch.setattr(nccl, "_release", lambda: (2, minor))
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", wish)
    devices = (None, torch.device("cuda", 1))
    assert [nccl.planned(name, each, options, 0).rules for each in devices] == [unbound, bound]


def job(*lines, backend="nccl", is_bound=False):
    device = "rank" if is_bound else None
    return "\n".join(
        [
            "dist.destroy_process_group()",
            f"dist.init_process_group({backend!r}, device_id={device})",
            "x = torch.ones(4).cuda()",
            *lines,
            "list(losses(steps=1))",
        ]
    )


GROUPS = "groups = [dist.new_group(), dist.new_group()]"
CROSSED = (
    "[w.wait() for w in [dist.all_reduce(x.clone(), group=g, async_op=True) "
    "for g in groups[:: 1 - 2 * (rank % 2)]]]"
)
OWN = "group = dist.new_group()"
BATCH = (
    "rank < 2 and [w.wait() for w in dist.batch_isend_irecv("
    "[dist.P2POp([dist.isend, dist.irecv][rank], x, 1 - rank, group)])]"
)
MIXED = (
    "rank == 0 and dist.send(x, 1)",
    "rank == 1 and dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 0)])[0].wait()",
)
PAIR = "dist.new_group([0, 1], use_local_synchronization=True)"
REST = "dist.new_group([2], use_local_synchronization=True)"

#: A job of three ranks, and its codes before torch 2.15 and from then on.
JOBS = {
    "first calls crossed": (job(GROUPS, CROSSED), ["deadlock"], []),
    "crossed after barriers": (job(GROUPS, "[*map(dist.barrier, groups)]", CROSSED), [], []),
    "crossed on bound groups": (
        job("groups = [dist.new_group(device_id=x.device) for _ in 'ab']", CROSSED),
        [],
        [],
    ),
    "first batch of two": (job(OWN, BATCH), ["deadlock"], []),
    "batch after a barrier": (job(OWN, "dist.barrier(group)", BATCH), [], []),
    "lone send and batched recv": (job(*MIXED), ["rank-mismatch"], []),
    "local group": (job(PAIR), [], ["rank-mismatch"]),
    "local group of a bound world": (job(PAIR, is_bound=True), *[["rank-mismatch"]] * 2),
    "a local group for each rank": (job(PAIR, REST, is_bound=True), [], []),
    "gloo group of a bound world": (
        job("dist.new_group([0, 1], backend='gloo')", is_bound=True),
        ["rank-mismatch"],
        [],
    ),
    "split by its members alone": (
        job("rank < 2 and dist.split_group(None, [[0, 1]])", is_bound=True),
        *[["rank-mismatch"]] * 2,
    ),
}


@pytest.mark.traces
@pytest.mark.parametrize("name", JOBS)
def test_what_making_a_communicator_needs(traced, name):
    text, before, since = JOBS[name]
    found = codes(traced(text, "--nproc-per-node 3", "all"))
    assert found == (since if ALWAYS_EAGER else before)


@pytest.mark.traces
def test_pairs_have_their_own_communicators_where_torch_has_nccl_lazy(traced):
    error, *_ = traced(job(*MIXED, backend="nccl-lazy")).findings
    has_it = torch_version() >= (2, 14)
    assert ("meets only another in a batch" if has_it else "has no backend") in error.message
