import doctest
import json
import os

import pytest
from hypothesis import given

from meshtrace import FormatError, MeshtraceError, UsageError, read_traces
from meshtrace.graph_checks.goldens import align
from meshtrace.ir import budget, cost, layout, modules, rules, words
from meshtrace.ir.files import safe_name, write_files
from meshtrace.ir.trace_json import encode, write_traces
from tests.builders import MESH, ROOT, call, schedules, trace_of


@pytest.mark.parametrize("module", [align, budget, cost, layout, modules, rules, words])
def test_doctests(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@given(calls=schedules())
def test_a_saved_trace_reads_back_equal(tmp_path_factory, calls):
    path = tmp_path_factory.getbasetemp() / "round_trip.json"
    traces = [trace_of(calls), trace_of({0: calls, 7: []}, program="other")]
    write_traces(traces, path)
    assert read_traces(path) == traces


def test_a_reformatted_trace_still_reads(tmp_path):
    trace = trace_of([call()])
    text = json.dumps(json.loads(encode(trace)), indent=2)
    (tmp_path / "t.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_traces(tmp_path / "t.json") == [trace]


def test_the_sample_of_format_1_opens_whole():
    path = ROOT / "tests/samples/trace-1.json"
    (trace,) = read_traces(path)

    def contains(new, old):
        if isinstance(old, dict):
            return all(contains(new[key], old[key]) for key in old)
        if isinstance(old, list):
            return len(new) == len(old) and all(map(contains, new, old))
        return new == old

    assert trace.graphs and contains(json.loads(encode(trace)), json.loads(path.read_text()))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format":1', '"format":2', "newer than this meshtrace"),
        ('"format":1', '"f":1', "not a meshtrace trace"),
        ('"all_reduce"', '"all_of_it"', "all_of_it"),
        ('["tp"]', '["pp"]', "axis 'pp' is not in the mesh"),
        ('"float32"', '"f32[1]\\nend"', "is not a dtype"),
        ('"ranks":[0]', '"ranks":[8]', "outside the mesh"),
        ('"tp":4', '"tp":0', "size 1 or more"),
        ("]}", "]", "not valid JSON"),
        pytest.param('"step"', "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_damaged_trace_is_refused(tmp_path, old, new, cause):
    (tmp_path / "t.json").write_text(encode(trace_of([call()])).replace(old, new))
    with pytest.raises(FormatError, match=f"t.json:1: .*{cause}"):
        read_traces(tmp_path / "t.json")


def test_filters():
    calls = [
        call(module="layers.1.mlp"),
        call("all_gather", "dp+tp", module="layers.10"),
        call(axis="dp", phase="backward"),
    ]
    trace = trace_of(calls)
    assert trace.collectives(kind="all_reduce") == [calls[0], calls[2]]
    assert trace.collectives(axis="dp") == calls[1:]
    assert trace.collectives(phase="backward") == calls[2:]
    assert trace.collectives(module="layers.1") == calls[:1]
    assert trace.collectives(module="layers.*") == calls[:2]
    with pytest.raises(UsageError, match="Did you mean 'all_gather'"):
        trace.collectives(kind="allgather")
    with pytest.raises(UsageError, match="no schedule for rank 3"):
        trace.collectives(rank=3)


@pytest.mark.parametrize(
    ("kind", "sent"),
    {"all_reduce": 6144, "all_gather": 12288, "reduce_scatter": 3072, "all_to_all": 3072}.items(),
)
def test_ring_bytes_of_4_kib_over_4_ranks(kind, sent):
    assert cost.bytes_sent(call(kind), MESH) == sent


def test_one_failed_write_changes_no_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(MeshtraceError, match="cannot write"):
        write_files({tmp_path / "a": "new", tmp_path / "a" / "b": "new"})
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"a": "old"}


def test_an_interrupted_write_changes_no_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_files({tmp_path / "a": "new"})
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"a": "old"}


def test_file_names_stay_in_their_folder_and_distinct():
    names = [safe_name(n) for n in ("../a", "a/b", "a_b", "a:b", "..", "x" * 400, "x" * 401)]
    assert len(set(names)) == 7
    assert all("/" not in name and name[0] != "." and len(name) < 200 for name in names)
