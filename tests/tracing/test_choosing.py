import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DeviceMesh, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

import meshtrace
from examples.basics import parallel_mlp, put
from tests.builders import codes, line_of

BIG = {"dp": 128, "tp": 8}


@pytest.mark.parametrize(
    ("ask", "when"),
    [
        (lambda mesh: mesh.get_local_rank("tp"), "build"),
        (lambda mesh: mesh["tp"].get_coordinate()[0], "build"),
        (lambda mesh: dist.get_rank(mesh.get_group("tp")), "eager"),
        (lambda mesh: mesh.get_group("tp").rank(), "eager"),
        (lambda mesh: mesh.get_local_rank("tp"), "compiled"),
    ],
)
def test_one_odd_rank_in_a_large_world_is_found(ask, when):
    @meshtrace.program(BIG, compile="whole" if when == "compiled" else "manual")
    def program(mesh):
        early, tp = ask(mesh) if when == "build" else None, mesh["tp"]

        def step(x):
            odd = (ask(mesh) if early is None else early) == 5
            return funcol.all_reduce(x, "max" if odd else "sum", tp) + 1

        return step, (torch.ones(2),)

    trace = meshtrace.trace(program)
    assert trace.traced_ranks == (*range(8), 1023) and codes(trace) == ["rank-mismatch"]


@pytest.mark.long
@pytest.mark.parametrize("ask", [lambda: dist.get_rank(), lambda: int(os.environ["RANK"])])
def test_past_the_cap_a_sample_covers_each_axis_and_says_so(ask):
    @meshtrace.program(BIG, compile="manual")
    def program(mesh):
        odd = ask() % 8 == 5
        return (lambda: odd or dist.barrier(mesh.get_group("tp"))), ()

    trace = meshtrace.trace(program)
    assert len(trace.traced_ranks) == 32 and codes(trace) == ["rank-mismatch", "ranks-sampled"]
    assert "ask" in line_of(next(f.source for f in trace.findings if f.code == "ranks-sampled"))


@pytest.mark.parametrize(("skip", "traced"), [("", (0, 4, 5, 7)), ("uneven-shards", (0, 7))])
def test_uneven_shards_add_a_rank_of_each_size(skip, traced, monkeypatch):
    @meshtrace.program({"tp": 8}, compile="manual")
    def program(mesh):
        return torch.neg, (put(torch.ones(9), mesh, Shard(0)).to_local(),)

    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    assert meshtrace.trace(program).traced_ranks == traced


def test_torchs_own_use_of_ranks_adds_none():
    program = meshtrace.program(BIG)(lambda mesh: (parallel_mlp(mesh["tp"]), (torch.ones(2, 8),)))
    trace = meshtrace.trace(program)
    assert trace.traced_ranks == (0, 1023) and not trace.findings


@pytest.mark.parametrize(("how", "found"), [("sync", ["deadlock"]), ("work", []), ("tensor", [])])
def test_waits_are_respected(how, found):
    @meshtrace.program({"dp": 2, "tp": 2}, compile="manual")
    def program(mesh):
        order = ("dp", "tp") if dist.get_rank() in (0, 3) else ("tp", "dp")

        def step():
            if how == "tensor":
                return sum([funcol.all_reduce(torch.ones(2), "sum", mesh[a]) for a in order])
            xs = {axis: torch.ones(2) for axis in order}
            works = [
                dist.all_reduce(xs[a], group=mesh.get_group(a), async_op=how == "work")
                for a in order
            ]
            return [work and work.wait() for work in works], xs

        return step, ()

    for real in (False, True):
        trace = meshtrace.trace(program, real=real)
        assert codes(trace) == found
        assert found or [call.wait for call in trace.collectives()] == [1, 0]


def test_a_member_of_a_partial_group_is_traced():
    @meshtrace.program({"tp": 4}, compile="manual")
    def program(mesh):
        outside = dist.new_group([1, 2]) == dist.GroupMember.NON_GROUP_MEMBER
        return (lambda: outside or dist.barrier()), ()

    assert codes(meshtrace.trace(program)) == ["rank-mismatch"]


@pytest.mark.parametrize(
    "ask",
    [
        lambda mesh: dist.get_process_group_ranks(mesh.get_group("tp"))[0] // 2,
        lambda mesh: dist.get_global_rank(mesh.get_group("tp"), 0) // 2,
        lambda mesh: int(os.getenv("LOCAL_RANK")) // 2,
        lambda mesh: int(dict(os.environ)["RANK"]) // 2,
        lambda mesh: mesh.get_rank() // 2,
        lambda mesh: compute_local_shape_and_global_offset((4,), mesh["dp"], [Shard(0)])[1][0],
        lambda mesh: DeviceMesh("cpu", [2, 3]).get_coordinate() is not None,
        lambda mesh: (dist.new_group([0, 1, 6, 7]), dist.new_group([2, 3, 4, 5]))[0] == -100,
        lambda mesh: int(put(torch.arange(4), mesh["dp"], Shard(0)).to_local()),
    ],
)
def test_each_way_of_learning_a_rank(ask):
    @meshtrace.program({"dp": 4, "tp": 2}, compile="manual", tensors="real")
    def program(mesh):
        return (lambda: ask(mesh) == 1 or dist.barrier(mesh.get_group("dp"))), ()

    assert codes(meshtrace.trace(program)) == ["rank-mismatch"]


@pytest.mark.parametrize(
    "read", [lambda: os.environ["RANK"], lambda: os.environ.get("RANK"), lambda: os.getenv("RANK")]
)
def test_a_rank_read_in_compiled_code(read):
    @meshtrace.program({"dp": 4})
    def program(mesh):
        def step(x):
            return funcol.all_reduce(x, "max" if read() == "1" else "sum", mesh) + 1

        return step, (torch.ones(2),)

    assert codes(meshtrace.trace(program)) == ["rank-mismatch"]


def test_a_rank_read_while_the_file_is_imported(cli, write):
    text = """
        import os
        RANK = int(os.environ.get("RANK", 0))

        @meshtrace.program({"dp": 4}, compile="manual")
        def step(mesh):
            return (lambda: RANK == 1 or dist.barrier()), ()
    """
    assert "rank-mismatch" in cli("trace", write("job.py", text)).out
