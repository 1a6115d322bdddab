"""Estimated peaks against what real CPU ranks allocate, by torch's profiler."""

import pytest
from torch.profiler import profile, record_function

import meshtrace
from tests.estimating import steps


def allocations(event):
    if hasattr(event.extra_fields, "total_allocated"):
        yield event
    for child in event.children:
        yield from allocations(child)


def real_peak(build):
    def on_rank(mesh):
        with profile(profile_memory=True) as profiler:
            step, args = build(mesh)
            step(*args)
            with record_function("steady"):
                step(*args)
        roots = profiler.profiler.kineto_results.experimental_event_tree()
        steady = next(each for each in roots if each.name == "steady")
        return max(each.extra_fields.total_allocated for each in allocations(steady))

    return meshtrace.run(on_rank, {"x": 2}, timeout=120)


@pytest.mark.parametrize(
    "build",
    [
        steps.fsdp,
        steps.fsdp_with_checkpoints,
        steps.tensor_parallel,
        steps.compiled_blocks,
        steps.pipeline,
        steps.gpipe,
    ],
)
def test_the_peak_is_within_5_percent_of_real_ranks(build):
    program = meshtrace.program({"x": 2}, compile="manual", backward=False)(build)
    trace = meshtrace.estimate(program, "h100-sxm")
    assert not trace.errors, str(trace)
    ours = {rank: kind.peak_bytes for kind in trace.estimate.ranks for rank in kind.ranks}
    real = real_peak(build)
    print(build.__name__, [f"{ours[n] / size - 1:+.1%}" for n, size in enumerate(real)])
    assert [ours[0], ours[1]] == pytest.approx(real, rel=0.05)
