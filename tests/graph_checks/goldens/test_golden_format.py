import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given

from meshtrace import FormatError
from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import (
    MAX_BYTES,
    Golden,
    parse_golden,
    read_golden,
)
from meshtrace.graph_checks.goldens.graph_goldens import read_graph_golden
from tests.builders import ROOT, call, schedules, trace_of

SAMPLE = ROOT / "tests/samples/collectives-1.golden"
HEAD = "# meshtrace golden 1\nmesh dp=2 tp=4\nforward\n"
LINE = "all_reduce(sum) tp f32[4] -> f32[4]\n"


def signatures(golden):
    return [(s.ranks, [c.signature for c in s.collectives]) for s in golden.sections]


@given(schedules(), schedules())
def test_write_then_read(first, second):
    golden = Golden.of(trace_of({0: first, 1: first, 2: first, 7: second}))
    read = parse_golden(golden.text())
    assert (read.mesh, signatures(read)) == (golden.mesh, signatures(golden))


def test_layers_fold_and_nest():
    step = [call("all_gather", module="embed")]
    step += [call(module=f"layers.{i}.{part}") for i in range(32) for part in ("attn", "mlp")]
    step += [call(phase="backward")]
    assert Golden.of(trace_of({0: step * 3, 7: step * 3})).body() == (
        "mesh dp=2 tp=4\n\n"
        "repeat 3\n"
        "  forward\n"
        "    all_gather tp  f32[1024] -> f32[1024]  # embed\n"
        "    repeat 32\n"
        "      all_reduce(sum) tp  f32[1024] -> f32[1024]  # layers.*.attn\n"
        "      all_reduce(sum) tp  f32[1024] -> f32[1024]  # layers.*.mlp\n"
        "    end\n"
        "  backward\n"
        "    all_reduce(sum) tp  f32[1024] -> f32[1024]\n"
        "end\n"
    )


def test_odd_names_stay_text():
    axis = "a b#=+\n%"
    odd = call(axes=(axis,), module="x\nend\x1b[2J\u2028")
    text = Golden.of(trace_of([odd], mesh={axis: 2})).text()
    assert len(text.splitlines()) == 5 and "\x1b" not in text
    assert parse_golden(text).sections[0].collectives[0].axes == (axis,)


def test_the_sample_of_format_2_opens_whole():
    path = ROOT / "tests/samples/collectives-2.golden"
    golden = read_golden(path)
    assert [call.wait for call in golden.sections[0].collectives] == [4, 1, 0, 1, None]
    assert golden.body() == path.read_text().split("\n", 2)[2]


@pytest.mark.parametrize("file", ["basics.py", "training.py::expert_parallel"])
@pytest.mark.traces
def test_goldens_that_format_1_wrote_still_pass(cli, file):
    goldens = ROOT / "tests/samples/goldens-1"
    result = cli("check", ROOT / "examples" / file, "--golden-dir", goldens)
    assert result.code == 0, result.out


@pytest.mark.traces
def test_goldens_from_when_a_program_had_no_values_pass_until_a_size_leaves_its_bound(cli):
    shutil.copytree(ROOT / "tests/samples/goldens-2", ".", dirs_exist_ok=True)
    assert cli("check", "model.py", "--golden-dir", ".").code == 0
    model = Path("model.py")
    model.write_text(
        model.read_text().replace("torch.ones(2, 4))\n\n\n", "torch.ones(3, 4))\n\n\n")
    )
    assert "i64[12,1]" in cli("check", "model.py::selected", "--golden-dir", ".").out


def test_the_samples_of_format_1_open_whole():
    golden = read_golden(SAMPLE)
    assert [(s.ranks, len(s.collectives)) for s in golden.sections] == [((0, 1, 2), 13), ((7,), 0)]
    assert golden.text() == SAMPLE.read_text()
    graphs = read_graph_golden(ROOT / "tests/samples/graphs-1.golden")
    assert (graphs.torch, len(graphs.statements())) == ("2.13", 8)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: re.sub(r"(?m)^ +", "", text).encode(),
        lambda text: text.replace("  ", "\t").encode(),
        lambda text: text.replace("\n", "  \n\n     ").encode(),
        lambda text: ("# licence\n" + text.replace("\n", "  # why\n# more\n")).encode(),
        lambda text: text.replace(",", ", ").rstrip().encode(),
    ],
)
def test_spelling_does_not_count(tmp_path, respell):
    (tmp_path / "g").write_bytes(respell(SAMPLE.read_text()))
    assert compare(read_golden(tmp_path / "g"), read_golden(SAMPLE)) == []


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "no `mesh` line"),
        ("mesh tp=2\n", 1, "expected `# meshtrace golden 1`"),
        ("# meshtrace golden 4\n", 1, "format 4 is newer than this meshtrace"),
        ("# meshtrace golden 1\nmesh tp=2 tp=2\n", 2, "each axis once"),
        (HEAD + "all_reduce(sum) tp f32[4] soon", 4, "expected a tensor"),
        (HEAD.replace("1", "2") + LINE + "wait", 5, "no pending call"),
        (HEAD.replace("1", "2") + "barrier tp async", 4, "needs a `wait` line"),
        (HEAD, 3, "either collectives or"),
        (HEAD + "<<<<<<< HEAD\n", 4, "merge conflict"),
        (HEAD + "allreduce tp\n", 4, "Did you mean 'all_reduce'"),
        (HEAD + "all_gather pp f32[1]\n", 4, "axis 'pp' is not in the mesh"),
        (HEAD + "all_gather tp f32[1\n", 4, "expected a tensor"),
        (HEAD + "all_gather tp f32[-1]\n", 4, "is not a size"),
        (HEAD + "all_gather tp f32[1] ->\n", 4, "after `->`"),
        (HEAD + "repeat 2\n" + LINE, 4, "has no `end`"),
        (HEAD + "end\n", 4, "has no `repeat`"),
        (HEAD + "repeat 99999999999\n", 4, "from 1 to 1,000,000"),
        (HEAD + "repeat 2\n" * 65, 68, "nest deeper"),
        (HEAD + "repeat 999999\n" * 2 + LINE + "end\n" * 2, 8, "unfolds to more"),
        (HEAD + "gather tp 99999999999*f32[1]\n", 4, "unfolds to more"),
        (HEAD + LINE + "ranks 0\n", 5, "must come before"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_refusals_name_file_line_and_cause(tmp_path, text, line, cause):
    (tmp_path / "g").write_text(text)
    with pytest.raises(FormatError) as error:
        read_golden(tmp_path / "g")
    assert str(error.value).startswith(f"{tmp_path / 'g'}:{line}: ") and cause in str(error.value)


def test_binary_and_oversized_files_are_refused(tmp_path):
    (tmp_path / "g").write_bytes(HEAD.encode() + b"\x80")
    with pytest.raises(FormatError, match="g: not UTF-8 text; save it as UTF-8"):
        read_golden(tmp_path / "g")
    with (tmp_path / "g").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(FormatError, match="larger than the limit of 64 MiB"):
        read_golden(tmp_path / "g")
