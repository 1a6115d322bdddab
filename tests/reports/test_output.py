import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from meshtrace.ir import Cause, Finding, Graph
from meshtrace.ir.trace_json import write_traces
from tests.builders import call, trace_of

NASTY = "</pre><script>document.title='owned'</script>[red]%0A\n::error::x\x1b[2J"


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


def test_trace_opens_with_the_cost_and_fits_80_columns(cli, saved):
    out = cli("trace", saved).out
    assert out.splitlines()[2:6] == [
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


class Dom(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("browser", [False, True], ids=["file", "chromium"])
def test_the_report(cli, saved, browser, tmp_path):
    golden = Path("golden_graphs/model/step.golden")
    golden.parent.mkdir(parents=True)
    golden.write_text("# meshtrace golden 1\nmesh dp=2 tp=4\nno collectives\n")
    assert cli("report", saved, "-o", "r.html").code == 0
    text = Path("r.html").read_text()
    if browser:
        chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
        quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
        flags = [
            *quiet.split(),
            f"--user-data-dir={tmp_path}/profile",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        text = subprocess.check_output(
            [chromium, *flags, "--dump-dom", (tmp_path / "r.html").as_uri()], text=True
        )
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
