"""The right answer for each program in silent.py. Those of `verify` are in test_numbers.py."""

import pytest

import meshtrace
from meshtrace._torch.version import torch_version
from tests import silent
from tests.builders import codes, schedule

REDUCE = "forward all_reduce"
#: The collectives of programs that get no finding.
HEALTHY = {
    "kernel_from_registry": [f"{REDUCE} tp"],
    "under_no_dispatch": [f"{REDUCE} tp"],
    "context_parallel_gather": ["forward all_gather cp"] * 2 + ["backward reduce_scatter cp"] * 2,
    "global_set_by_builder": [f"{REDUCE} tp"],
    "nccl_ignores_tags": ["forward send pp"],
    "gloo_side_group": ["forward barrier dp"],
    "polled_until_done": [f"{REDUCE} dp"],
    "coalesced_on_device": [f"{REDUCE} dp"],
    "loader_with_worker": [f"{REDUCE} dp"] * 2,
    "function_named_run_node": [f"{REDUCE} dp"],
    "eager_backend_option": ["forward all_gather tp"],
}
FAULTY = {
    "own_mesh_in_another_order": ["budget", "other-mesh"],
    "rank_through_sampler": ["rank-mismatch"],
    "rank_within_node": ["rank-mismatch"],
    "rank_from_environment_in_step": ["rank-mismatch"],
    "uneven_all_to_all": ["budget"],
    "crossed_polling": ["deadlock"],
    "crossed_futures": ["deadlock"],
    "crossed_group_methods": ["deadlock"],
    "group_receives_first": ["deadlock"],
    "gather_into_wrong_size": ["invalid-call"],
    "nccl_receives_first": ["deadlock"],
    "nccl_matches_in_order": ["rank-mismatch"],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    trace = meshtrace.trace(getattr(silent, name))
    assert (codes(trace), schedule(trace, 0)) == ([], HEALTHY[name])


@pytest.mark.parametrize("name", FAULTY)
def test_faulty(name):
    assert codes(meshtrace.trace(getattr(silent, name))) == FAULTY[name]


@pytest.mark.parametrize(
    "name", [name for name in HEALTHY if getattr(silent, name).device == "cpu"]
)
def test_gloo_ranks_run_the_same_calls(name):
    trace = meshtrace.trace(getattr(silent, name), real=True, timeout=60)
    assert (codes(trace), schedule(trace, 0)) == ([], HEALTHY[name])


@pytest.mark.parametrize("name", ["nccl_receives_first", "nccl_matches_in_order"])
def test_what_hangs_on_nccl_runs_on_gloo(name):
    program = getattr(silent, name).with_options(device="cpu")
    assert not meshtrace.trace(program).findings
    assert not meshtrace.trace(program, real=True, timeout=60).findings


def test_uneven_bytes_follow_the_splits():
    trace = meshtrace.trace(silent.uneven_all_to_all)
    assert [trace.collectives(rank=rank).bytes for rank in (0, 1)] == [7 << 10] * 2


def test_the_eager_backend_gives_no_aot_graph():
    assert [graph.kind for graph in meshtrace.trace(silent.eager_backend_option).graphs] == [
        "dynamo"
    ]


@pytest.mark.skipif(torch_version() != (2, 13), reason="the fault is that of torch 2.13")
def test_a_compiled_transfer_to_a_peer_outside_its_group():
    assert codes(meshtrace.trace(silent.compiled_isend_in_subgroup)) == ["invalid-call"]
