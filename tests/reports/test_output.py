import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from meshtrace.ir import Cause, Finding, Graph
from meshtrace.ir.trace_json import write_traces
from tests.builders import call, trace_of
from tests.pages import NASTY, Dom, as_chromium_has_it


@pytest.fixture
def saved(cli):
    Path("a,b.py").write_text("y = x.cumsum(0) < z  # <img src=x>\n")
    cause = Cause("implicit", "aten.cumsum.default", "tp: Shard(0) -> Replicate", "self")
    calls = [
        call("all_gather", module=f"model.layers.{i}.self_attn", source="a,b.py:1", cause=cause)
        for i in range(32)
    ]
    trace = trace_of(
        [*calls, call(axis="dp", phase="backward", module=NASTY)],
        findings=(Finding.of("graph-break", NASTY, source="nowhere.py:3"),),
        graphs=(
            Graph(
                kind="aot_forward",
                region=0,
                ranks=(0,),
                text=f"v1 = _c10d_functional.all_reduce(v0)\n{NASTY}",
            ),
        ),
    )
    write_traces([trace], Path("t.json"))
    return "t.json"


def test_trace_has_the_verdict_the_findings_and_the_cost_in_80_columns(cli, saved):
    out = cli("trace", saved).out
    head, cost, *_ = out.split("\n\n")
    assert head.startswith("ok  step  mesh") and head.splitlines()[1].startswith("graph-break")
    assert cost.splitlines()[:4] == [
        "rank 0: 33 collectives, 388 KiB sent by each",
        "  over  kind        forward  backward  calls     sent",
        "  tp    all_gather  384 KiB         -     32  384 KiB",
        "  dp    all_reduce        -     4 KiB      1    4 KiB",
    ]
    assert "repeat 32" in out and "\x1b" not in out and "[red]" in out
    assert max(len(line) for line in out.splitlines() if "script" not in line) <= 80


def test_colour_only_where_it_is_wanted(cli, saved, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[36m" in cli("trace", saved).out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli("trace", saved).out


def test_github(cli, saved, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    lines = cli("check", saved).out.splitlines()
    commands = [line for line in lines if line.lstrip().startswith("::")]
    assert [command.rpartition(" in step::")[0] for command in commands] == [
        "::warning title=graph-break",
        "::warning file=a%2Cb.py,line=1,title=implicit-redistribute",
        "::error title=golden-missing",
    ]
    assert "%250A%0A" in commands[0]
    summary = Path("summary.md").read_text()
    assert "384 KiB over tp" in summary and "<script" not in summary and "&lt;script" in summary


@pytest.mark.parametrize("browser", [False, True], ids=["file", "chromium"])
def test_the_report(cli, saved, browser, tmp_path):
    golden = Path("golden_graphs/model/step.golden")
    golden.parent.mkdir(parents=True)
    golden.write_text("# meshtrace golden 1\nmesh dp=2 tp=4\nno collectives\n")
    assert cli("report", saved, "-o", "r.html").code == 0
    text = Path("r.html").read_text()
    if browser:
        text = as_chromium_has_it(tmp_path / "r.html")
    dom = Dom(text)
    names = [tag for tag, _ in dom.tags]
    assert not {"script", "img", "link"} & set(names) and names.count("mark") == 1
    links = [attributes["href"] for tag, attributes in dom.tags if tag == "a"]
    assert len(links) == 33 and set(links) <= {
        f"#{attributes.get('id')}" for _, attributes in dom.tags
    }
    assert sum(attributes.get("class") == "lane" for _, attributes in dom.tags) == 2
    for words in (
        "meshtrace: step",
        "33 collectives added",
        "<img src=x>",
        "<script>",
        "aten.cumsum needs",
    ):
        assert words in dom.text


def commands_in(text):
    return [line for line in text.splitlines() if line.startswith("::")]


def test_the_annotations_that_github_shows_are_the_most_useful(cli):
    many = [Finding.of("wrong-value", f"{n}" + "x" * 5000) for n in range(12)]
    write_traces([trace_of([], findings=(*many, Finding.of("rank-failed", "!")))], Path("t.json"))
    commands = commands_in(cli("trace", "t.json", "--format", "github").out)
    assert "rank-failed" in commands[0]
    assert max(len(unquote(each.split("::", 2)[2])) for each in commands) == 4096


@pytest.mark.traces
def test_no_control_character_gets_out(cli, write, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    nasty = "a\x1b[2J\x07\r::error::b"
    write("broken.py", f"raise ImportError({nasty!r})")
    write_traces([trace_of([call()], program=nasty)], Path("t.json"))
    results = [cli("check", target) for target in ("broken.py", "t.json")]
    text = (
        "".join(each.out + each.err for each in results) + Path("summary.md").read_bytes().decode()
    )
    assert "[2J" in text and not set(text) & set("\x1b\x07\r")
    assert len(commands_in(text)) == 2


def test_report_does_not_say_ok_of_a_changed_golden(cli):
    write_traces([trace_of([call()])], Path("t.json"))
    cli("check", "t.json", "--update")
    assert cli("report", "t.json", "-o", "r.html").out.startswith("ok")
    write_traces([trace_of([call(size=2)])], Path("t.json"))
    out = cli("report", "t.json", "-o", "r.html").out
    assert "changed" in out and "ok " not in out


@pytest.mark.parametrize("form", ["text", "json", "github"])
def test_output_that_cannot_be_written_is_a_message(saved, form):
    with open("out.txt", "w") as out:
        result = subprocess.run(
            [sys.executable, "-m", "meshtrace", "trace", saved, "--format", form],
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
        )
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1
    assert "File too large" in result.stderr


def test_a_pipe_is_written_to_and_not_replaced(cli, saved):
    os.mkfifo("pipe")
    reader = subprocess.Popen(["cat", "pipe"], stdout=open("read.json", "w"))  # noqa: SIM115
    try:
        assert cli("trace", saved, "-o", "pipe").code == 0 and Path("pipe").is_fifo()
        reader.wait(20)
    finally:
        reader.kill()
    assert cli("diff", saved, "read.json").code == 0


def test_sorting_a_traces_keys_keeps_its_axes_in_order(cli):
    write_traces([trace_of([call()], {"tp": 2, "dp": 4})], Path("t.json"))
    Path("s.json").write_text(json.dumps(json.loads(Path("t.json").read_text()), sort_keys=True))
    assert "mesh tp=2 dp=4" in cli("trace", "s.json").out
    assert cli("diff", "t.json", "s.json").code == 0


def test_sizes_that_all_change_by_one_factor_are_one_line(cli):
    for name, factor in (("a.json", 1), ("b.json", 2)):
        calls = [call(size=n * factor, module=f"m{n}") for n in range(1, 9)]
        write_traces([trace_of(calls)], Path(name))
    out = cli("diff", "a.json", "b.json").out
    assert len(out.splitlines()) <= 3 and "8 collectives resized" in out, out


def test_children_of_a_sequential_keep_their_numbers(cli):
    calls = [
        call(kind, module=f"blocks.{layer}.{child}")
        for layer in range(8)
        for child, kind in ((0, "all_gather"), (2, "reduce_scatter"))
    ]
    write_traces([trace_of(calls)], Path("t.json"))
    out = cli("trace", "t.json").out
    assert "blocks.*.0" in out and "blocks.*.2" in out and "*.*" not in out
