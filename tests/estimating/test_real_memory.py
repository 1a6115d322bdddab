"""Estimated peaks against what real CPU ranks allocate, by torch's profiler."""

import pytest
from torch.profiler import profile, record_function

import meshtrace
from tests.estimating import steps


def allocations(event, in_call=False):
    if hasattr(event.extra_fields, "alloc_size"):
        yield event, in_call
    for child in event.children:
        yield from allocations(child, in_call or event.name.startswith("c10d::"))


def peak_in(profiler, name):
    """gloo's threads free its own copies unseen, so those count only while their call lasts."""
    roots = profiler.profiler.kineto_results.experimental_event_tree()
    start = next(each for each in roots if each.name == name).start_time_ns
    events = (each for root in roots for each in allocations(root))
    live, peak = {}, 0
    for event, in_call in sorted(events, key=lambda each: each[0].start_time_ns):
        block = event.extra_fields
        live[block.ptr] = max(block.alloc_size, 0)
        peak = max(peak, sum(live.values()) * (event.start_time_ns > start))
        if in_call or block.alloc_size < 0:
            del live[block.ptr]
    return peak


def real_peaks(build):
    def on_rank(mesh):
        with profile(profile_memory=True) as profiler:
            step, args = build(mesh)
            step(*args)
            with record_function("steady"):
                step(*args)
        return peak_in(profiler, "steady")

    # Now and then a buffer's last reference is a gloo thread's, and it then seems to stay alive.
    runs = [meshtrace.run(on_rank, {"x": 2}, timeout=120) for _ in range(2)]
    return list(map(min, *runs))


@pytest.mark.long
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
    real = real_peaks(build)
    print(build.__name__, [f"{ours[n] / size - 1:+.1%}" for n, size in enumerate(real)])
    assert [ours[0], ours[1]] == pytest.approx(real, rel=0.05)
