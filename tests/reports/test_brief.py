"""The default output: the verdict first, and all else in a screenful."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from meshtrace.ir import Finding
from meshtrace.ir.trace_json import write_traces
from meshtrace.reports.brief import MAX_LINES, brief_lines
from tests.builders import call, schedules, trace_of


def job_of(by_rank, **fields):
    """Each rank has a list of calls for its set-up and for each step."""
    calls = {
        rank: [replace(c, step=n) for n, part in enumerate(parts) for c in part]
        for rank, parts in by_rank.items()
    }
    trace = trace_of(calls, **fields)
    steps = tuple(replace(each, steps=3) for each in trace.schedules)
    return replace(trace, schedules=steps)


@pytest.fixture
def shown(cli, tmp_path):
    def show(trace, *flags):
        write_traces([trace], tmp_path / "saved.json")
        return cli("trace", "saved.json", *flags).out

    return show


def test_a_short_step_is_shown_whole_and_the_rest_as_differences(shown):
    step = [call(source="train.py:7")]
    text = shown(job_of({0: [[call("broadcast", root=0)], step * 2, step, step]}))
    assert text.startswith("ok  step  mesh dp=2 tp=4")
    assert "step 3\n  forward\n    all_reduce(sum) tp  f32[1024] -> f32[1024]\n" in text
    assert "besides step 3\n  set-up: 1 broadcast tp\n  step 1: +1 all_reduce tp\n" in text
    assert "--full" in text and "--full" not in shown(trace_of(step))


def test_other_ranks_are_differences(shown):
    mine, theirs = [call(axis="dp")], [call(axis="dp", size=8)]
    text = shown(job_of({0: [[], *[mine] * 3], 1: [[], *[mine * 3] * 3], 2: [[], *[theirs] * 3]}))
    assert "  rank 1: +2 all_reduce dp\n" in text
    assert "  rank 2: the same kinds, with other sizes or peers\n" in text


def test_a_long_step_is_left_to_full(shown):
    step = [call(size=n + 1, source=f"train.py:{n}", module=f"part{n}") for n in range(200)]
    trace = job_of({0: [[], step, step, step]})
    assert len(shown(trace).splitlines()) <= MAX_LINES and "f32[200]" not in shown(trace)
    full = shown(trace, "--full")
    assert all(f"f32[{n + 1}] ->" in full for n in range(200))


@settings(max_examples=15)
@given(st.lists(st.lists(schedules(), min_size=4, max_size=4), min_size=1, max_size=8))
def test_any_job_fits(ranks):
    assert len(brief_lines(job_of(dict(enumerate(ranks))), 80, MAX_LINES - 5)) <= MAX_LINES - 5


def test_errors_lead_and_warnings_of_one_cause_are_folded(shown):
    breaks = [
        Finding(code="graph-break", severity="warning", message=f"why {n}", source="m.py:3")
        for n in range(5)
    ]
    other = Finding(code="graph-break", severity="warning", message="another", source="m.py:9")
    error = Finding(code="rank-failed", severity="error", message="it raised", source="m.py:20")
    trace = trace_of([call()], findings=(*breaks, other, error))
    lines = shown(trace).splitlines()
    assert [line.split()[0] for line in lines[:2]] == ["FAILED", "rank-failed"]
    assert sum(line.startswith("graph-break") for line in lines) == 2
    assert "  and 4 more like it, at m.py:3; --full shows all" in lines
    assert shown(trace, "--full").count("graph-break") == 6
