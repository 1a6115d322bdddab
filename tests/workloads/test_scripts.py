"""Whole scripts, unchanged, against what gloo runs."""

import json
from collections import Counter

import pytest

import meshtrace
from tests.builders import codes, line_of
from tests.real_runs import SCRIPTS, as_gloo_lists_it, job_of, on_gloo

TRUTH = json.loads((SCRIPTS / "truth.json").read_text())
HABITS = {
    "DDP": "unused_parameters static_graph buffers comm_hook join compiled_ddp zero grad_scaler",
    "loops": "loader_workers objects:3 evaluation gradients_by_hand pipeline_by_hand:3",
    "meshes": "hsdp:4 sequence_parallel recomputation checkpoints pipeline_of_replicas:4 interleaved_pipeline",
}


def kinds(calls):
    return Counter(call.kind for call in calls)


@pytest.mark.long
@pytest.mark.parametrize("name", TRUTH)
def test_the_steady_step_has_gloos_counts(name):
    trace = meshtrace.trace(job_of(TRUTH[name]["ranks"], name))
    assert not trace.findings and kinds(trace.collectives()) == TRUTH[name]["steady"]


@pytest.mark.parametrize(
    "group",
    ["DDP", *(pytest.param(name, marks=pytest.mark.stacks) for name in ("loops", "meshes"))],
)
@pytest.mark.extra
def test_each_rank_makes_the_calls_that_it_makes_on_gloo(group):
    words = (word.partition(":") for word in HABITS[group].split())
    jobs = {name: (int(ranks or 2), "habits.py", name) for name, _, ranks in words}
    for name, calls in on_gloo(jobs).items():
        trace = meshtrace.trace(job_of(*jobs[name], steps=9))
        assert codes(trace) == ["implicit-redistribute"] * (name == "sequence_parallel"), trace
        assert as_gloo_lists_it(trace) == calls, name


@pytest.mark.parametrize(
    ("ranks", "name", "line"),
    [
        (2, "checkpoint_on_rank_zero.py", "full_tensor()"),
        (4, "own_group_only.py", "new_group(nodes[rank // 2]"),
        (2, "uneven_batches.py", "loss.backward()"),
    ],
)
def test_a_hang_is_found_and_its_mended_twin_is_quiet(ranks, name, line):
    first, *_ = meshtrace.trace(job_of(ranks, name)).errors
    assert first.code == "rank-mismatch" and line in line_of(first.source)
    assert not meshtrace.trace(job_of(ranks, name, "fixed")).findings


@pytest.mark.extra
def test_routed_sizes_are_balanced_and_said_to_be():
    trace = meshtrace.trace(job_of(2, "experts.py"))
    (note,) = trace.stand_ins
    assert "topk" in line_of(note.chosen_at) and "balanced stand-in" in str(trace)
    shapes = [call.inputs[0].shape for call in trace.collectives("all_to_all", phase="forward")]
    assert shapes == [(4,), (24, 16), (24, 8)] and not any(c.splits for c in trace.collectives())


@pytest.mark.stacks
def test_llama_on_512_ranks_allocates_no_weights(tmp_path, capfd):
    peak = 'print("peak", __import__("resource").getrusage(0).ru_maxrss >> 10)'
    text = (
        (SCRIPTS / "llama_8b.py")
        .read_text()
        .replace("optimizer.zero_grad()", f"optimizer.zero_grad(); {peak}")
    )
    (tmp_path / "llama.py").write_text(text)
    trace = meshtrace.trace(
        meshtrace.job("torchrun --nnodes 64 --nproc-per-node 8 llama.py", cwd=tmp_path, steps=2)
    )
    assert kinds(trace.collectives()) == {"all_gather": 65, "reduce_scatter": 33, "all_reduce": 2}
    assert (trace.mesh, trace.traced_ranks, trace.findings) == ({"dp": 512}, (0, 7, 504, 511), ())
    peaks = [
        int(line.split()[1])
        for line in capfd.readouterr().err.splitlines()
        if line.startswith("peak")
    ]
    assert len(peaks) == 8 and max(peaks) < 900
