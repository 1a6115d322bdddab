"""Which values stay real, and when a stand-in is worth a warning."""

import pytest

from tests.builders import codes

LOGGING = """
    import json, logging, math
    best, history = math.inf, []
    for loss in losses():
        dist.all_reduce(loss)
        value = loss.item()
        history += [loss.tolist(), float(loss), loss.cpu().numpy(), int(loss > 3)]
        print(f"{value:.3f} {loss:.1f} {math.exp(min(value, 9))}", loss, json.dumps(value))
        if value < best:
            best = value
            logging.info("best so far")
        if not math.isfinite(value):
            raise RuntimeError("diverged")
"""


def test_what_is_only_logged_is_no_finding(traced):
    assert traced(LOGGING).findings == ()


@pytest.mark.parametrize(
    "decision",
    [
        "if loss.item() < 0.1: break",
        "if loss > 5: dist.barrier()",
        "if (now := loss.item()) < best: best = now; dist.barrier()",
        "dist.all_reduce(torch.ones(min(9, int(loss.item()) + 1)).cuda())",
    ],
)
@pytest.mark.every(6)
def test_a_stand_in_that_decides_the_schedule_is_named_among_those_that_do_not(traced, decision):
    (warning,) = traced(f"""
        best = 9.0
        for loss in losses():
            dist.all_reduce(loss)
            logged = [loss.item(), loss.item(), float(loss)]
            {decision}
    """).findings
    assert (warning.code, warning.source) == ("value-dependent", "train.py:25")


@pytest.mark.long
def test_too_many_reads_are_said_to_be_left_out(traced):
    reads = ", ".join(["loss.item()"] * 49)
    (warning,) = traced(f"for loss in losses(): [{reads}]", "--nproc-per-node 1", steps=1).findings
    assert "more than 48 places" in warning.message


def test_a_loader_thread_that_a_copy_lacks_is_no_finding(traced):
    assert not traced("""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        for loss in losses(batch=lambda: pool.submit(torch.ones, 2, 4).result().cuda()):
            history = [loss.item()]
    """).findings


def test_counters_seeds_configs_and_tokens_are_the_real_ones(traced):
    text = """
        config = [{"width": 6} if rank == 0 else None]
        dist.broadcast_object_list(config)
        tokens = (torch.arange(4096) * (rank == world - 1)).cuda()
        dist.broadcast(tokens, world - 1)
        assert config == [{"width": 6}] and tokens.tolist() == list(range(4096))
        ranks = torch.empty(world, dtype=torch.long, device="cuda")
        dist.all_gather_into_tensor(ranks, torch.tensor([rank], device="cuda"))
        assert ranks.tolist() == list(range(world))
        for step, loss in enumerate(losses()):
            seen = torch.tensor(step + 1, device="cuda")
            work = dist.all_reduce(seen, async_op=True)
            work.wait()
            if seen.item() == 2 * world:
                dist.barrier()
    """
    trace = traced(text, "--nnodes 4 --nproc-per-node 8")
    assert not trace.findings
    assert [call.step for call in trace.collectives("barrier", step="all")] == [2]


def test_ranks_that_wait_for_each_others_values_are_a_finding_and_no_hang(traced):
    assert codes(
        traced("""
        x = torch.zeros(1, dtype=torch.long, device="cuda")
        dist.recv(x, 1 - rank)
        dist.send(x, 1 - rank)
        list(losses())
    """)
    ) == ["deadlock"]


def test_a_rank_that_waits_in_vain_never_passes(traced):
    trace = traced("""
        side = dist.new_group(backend="gloo")
        for loss in losses():
            if rank == 0:
                dist.recv(torch.zeros(1, dtype=torch.long), group=side)
    """)
    assert trace.errors and 0 in trace.errors[0].ranks


def test_a_truncated_draw_shares_the_seed_as_any_other_does(traced):
    trace = traced("""
        from torch.distributed.tensor import Replicate, empty
        own = init_device_mesh("cuda", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
        weight = nn.Parameter(empty(4, 4, device_mesh=own, placements=[Replicate()]))
        (nn.init.trunc_normal_ if rank else nn.init.normal_)(weight)
        next(losses(nn.Linear(4, 4).cuda()))
        """)
    assert [[call.kind for call in own.collectives] for own in trace.schedules] == [["broadcast"]]
