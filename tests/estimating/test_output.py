"""What is shown of estimates, from saved ones."""

import itertools
import json
from pathlib import Path

import msgspec
import pytest

import meshtrace
from meshtrace.estimating.estimator import estimate_of
from meshtrace.estimating.hardware import find_hardware
from meshtrace.estimating.taping.tape import Free, Place, Start, Wait
from meshtrace.ir.budget import Policy
from meshtrace.ir.trace_json import write_traces
from tests.builders import call, trace_of
from tests.estimating.tapes import allocating, computing, tape_of
from tests.pages import NASTY, Dom, as_chromium_has_it

GATHER = call("all_gather", size=10**9, module=NASTY, source="model.py:7")


def save(name, gib, **fields):
    entries = [
        allocating(0, 10 << 30, use="weights"),
        computing(100, place=Place("forward", NASTY, None)),
        allocating(1, gib << 30),
        *(Start(0, 0, GATHER), Wait(0, 0), computing(200), Free(1), computing(100)),
    ]
    trace = trace_of([GATHER], **fields)
    estimate = estimate_of(trace, {0: tape_of(entries)}, find_hardware("h100-sxm"))
    write_traces([trace := msgspec.structs.replace(trace, estimate=estimate)], Path(name))
    return trace


def test_the_output_says_that_it_is_an_estimate_and_how_good(cli):
    trace = save("a.json", 20)
    assert meshtrace.read_traces(Path("a.json")) == [trace]
    result = cli("estimate", "a.json", "--hardware", "h100-sxm")
    text = " ".join(result.out.split())
    assert result.code == 0 and "\x1b" not in text
    for words in (
        "memory fits: 30.8 GiB of 79.2 GiB (30 GiB live, 30 GiB reserved, 770 MiB for CUDA and NCCL)",
        "weights 10 GiB, activations 20 GiB",
        "20 GiB activations model.py:1 in layers.0",
        "forward all_gather tp, 1 wait model.py:7",
        "This is an estimate. On 47 published runs",
        "compute by kernel: elementwise 100%",
    ):
        assert words in text
    figures = cli("estimate", "a.json", "--hardware", "h100-sxm", "--format", "json").json[0]
    assert figures["estimate"]["step_seconds"] == pytest.approx(
        figures["estimate"]["compute_seconds"] + figures["estimate"]["exposed_seconds"]
    )
    assert "no estimate of step on h200" in cli("estimate", "a.json", "--hardware", "h200").err


def test_what_does_not_fit_fails_and_its_twin_does_not(cli):
    save("a.json", 68, program="snug"), save("b.json", 70, program="large")
    snug, large = (cli("estimate", each, "--hardware", "h100-sxm") for each in ("a.json", "b.json"))
    assert snug.code == 0 and "fits: 78.8 GiB" in snug.out
    assert large.code == 1 and "out-of-memory  large: an estimated 80.8 GiB in forward" in large.out
    both = cli("estimate", "a.json", "b.json", "--hardware", "h100-sxm")
    rows = both.out.splitlines()[2:4]
    assert both.code == 1 and rows[0].endswith("78.8 GiB  fits") and "out-of-memory" in rows[1]


def test_a_budget_of_memory_never_passes_unmeasured(cli):
    policy = Policy(budgets=("at most 30 GiB of memory",))
    save("a.json", 20, policy=policy), save("b.json", 21, policy=policy)
    write_traces([trace_of([GATHER], policy=policy)], Path("c.json"))
    within, over, unknown = (cli("trace", f"{name}.json") for name in "abc")
    assert (within.code, over.code, unknown.code) == (0, 1, 1)
    assert "an estimated 31 GiB" in " ".join(over.out.split())
    assert "cannot be checked" in unknown.out
    for text in ("at most 3 memory", "at most 1 GiB of memory over tp", "no memory"):
        with pytest.raises(meshtrace.UsageError, match="at most 70 GiB of memory"):
            Policy(budgets=(text,)).check()


def test_a_diff_says_what_the_change_costs_and_a_golden_holds_no_estimate(cli):
    save("a.json", 20), save("b.json", 26)
    assert cli("diff", "a.json", "a.json").out == "no change\n"
    result = cli("diff", "a.json", "b.json")
    assert result.code == 0
    assert "live memory 30 GiB -> 36 GiB +6 GiB +20.0%" in " ".join(result.out.split())
    assert cli("check", "a.json", "--update").code == 0 and cli("check", "b.json").code == 0


def test_the_timeline_is_in_the_trace_event_format(cli):
    estimate = save("a.json", 20).estimate
    assert cli("estimate", "a.json", "--hardware", "h100-sxm", "--timeline", "t.json").code == 0
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert list(threads.values()) == ["compute", "tp"]
    slices = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(slices))
    assert slices[-1][1] == pytest.approx(estimate.step_seconds * 1e6)
    levels = [e["args"]["bytes"] >> 30 for e in events if e["ph"] == "C"]
    assert [level for level, _ in itertools.groupby(levels)] == [10, 30, 10]
    assert cli("estimate", "a.json", "--hardware", "h100-sxm", "--timeline", "a.json").code == 2


def test_the_report_draws_memory_and_streams(cli, tmp_path):
    save("a.json", 20)
    assert cli("report", "a.json", "-o", "r.html").code == 0
    dom = Dom(as_chromium_has_it(tmp_path / "r.html"))
    classes = [attributes.get("class") for _, attributes in dom.tags]
    assert "script" not in [tag for tag, _ in dom.tags]
    assert classes.count("memory") == 1 and classes.count("lane") == 2 + 2
    assert "peak 30 GiB" in dom.text and "This is an estimate" in dom.text
