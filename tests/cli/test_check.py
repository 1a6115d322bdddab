import shlex
from pathlib import Path

import pytest

MLP = """
class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
    def forward(self, x):
        return self.down(self.up(x).relu())

@meshtrace.program(mesh={"dp": 2, "tp": 2})
def mlp(mesh):
    pass
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(MLP(), mesh["tp"], plan), (torch.randn(4, 8),)
"""
GOLDEN = Path("golden_graphs/model/mlp.golden")


def tiny(*names, body="dist.all_reduce(torch.ones(2))"):
    template = (
        '@meshtrace.program(mesh={{"tp": 2}}, compile="manual")\n'
        "def {}(mesh):\n    return (lambda: {}), ()\n"
    )
    return "".join(template.format(name, body) for name in names)


def goldens():
    return {str(p.relative_to("golden_graphs")): p.read_text() for p in Path().glob("g*/*/*")}


def test_only_communication_fails_a_golden(cli, write):
    write("model.py", MLP)
    missing = cli("check", "model.py")
    assert missing.code == 1 and "golden-missing" in missing.out and not GOLDEN.exists()
    assert cli("check", "model.py", "--update").code == 0

    write(
        "model.py",
        MLP.replace("down", "out")
        .replace("relu", "tanh")
        .replace("pass", "dist.new_group([0, 3])"),
    )
    assert cli("check", "model.py").code == 0

    write("model.py", MLP.replace("randn(4", "randn(6"))
    assert cli("check", "model.py").out == (
        "FAILED  mlp: 1 collective, ranks 0,3 of 4 traced, backend aot_eager\n"
        "golden-changed  mlp: 1 collective resized, +64 B a step over tp\n"
        "  forward   - all_reduce(sum) tp  f32[4,8] -> f32[4,8]\n"
        "            + all_reduce(sum) tp  f32[6,8] -> f32[6,8]  (resized)\n"
        "              model.py:12 in down: redistribute tp: Partial -> Replicate (explicit)\n"
        "If this is intended: meshtrace check model.py::mlp --update\n"
    )
    for old, new, words in [
        ('mesh["tp"]', 'mesh["dp"]', "1 collective moved to another axis"),
        ("RowwiseParallel()", "RowwiseParallel(output_layouts=Shard(0))", "+ reduce_scatter(sum)"),
    ]:
        write("model.py", MLP.replace(old, new))
        result = cli("check", "model.py")
        assert result.code == 1 and words in result.out


def test_graph_goldens(cli, write):
    write("model.py", MLP)
    assert cli("check", "model.py", "--graphs", "--update").code == 0
    assert len(goldens()) == 4
    write("model.py", MLP.replace("down", "out").replace("pass", "dist.new_group([0, 3])"))
    assert cli("check", "model.py", "--graphs").code == 0
    write("model.py", MLP.replace("relu", "tanh"))
    result = cli("check", "model.py", "--graphs")
    assert result.code == 1 and "aten.tanh" in result.out and "--graphs --update" in result.out


def test_a_failing_program_stops_no_other_and_changes_no_golden(cli, write):
    write("model.py", tiny("a", "b"))
    cli("check", "model.py", "--update")
    before = goldens()
    write("model.py", tiny("a", body="1 / 0") + tiny("b", body="dist.barrier()"))
    result = cli("check", "model.py", "--update", "--prune", "--format", "json")
    assert result.code == 1 and goldens() == before
    first, second = result.json
    assert first["findings"][0]["code"] == "rank-failed"
    assert second["schedules"][0]["collectives"][0]["kind"] == "barrier"


def test_a_malformed_golden_is_refused_and_can_be_replaced(cli, write):
    write("model.py", tiny("mlp"))
    GOLDEN.parent.mkdir(parents=True)
    GOLDEN.write_text("# meshtrace golden 1\n=======\n")
    result = cli("check", "model.py")
    assert (result.code, result.err) == (
        2,
        f"meshtrace: {GOLDEN}:2: unresolved merge conflict marker =======\n"
        "To replace it: meshtrace check model.py::mlp --update\n",
    )
    assert cli("check", "model.py", "--update").code == cli("check", "model.py").code == 0


def test_pruning_touches_only_what_the_run_can_speak_for(cli, write):
    for file, names in {"p/one.py": "ab", "p/two.py": "a", "q/three.py": "a"}.items():
        write(file, tiny(*names))
    cli("check", "p", "q", "--update")
    write("p/one.py", tiny("a"))
    Path("p/two.py").unlink()
    cli("check", "p/one.py::a", "--prune")
    assert "2 unused goldens" in cli("check", "p").out and len(goldens()) == 4
    cli("check", "p/one.py", "--prune")
    assert sorted(goldens()) == ["one/a.golden", "three/a.golden", "two/a.golden"]
    cli("check", "p", "--prune")
    assert sorted(goldens()) == ["one/a.golden", "three/a.golden"]


def test_files_of_one_name(cli, write):
    write("p/m.py", tiny("a"))
    write("q/m.py", tiny("b"))
    cli("check", ".", "--update")
    cli("check", "p", "--prune")
    assert len(goldens()) == 2
    write("q/m.py", tiny("a"))
    result = cli("check", ".")
    assert result.code == 2 and "would share" in result.err


def test_saved_traces_can_be_shown_checked_and_compared(cli, write):
    write("model.py", tiny("mlp", body="print('hello') or dist.all_reduce(torch.ones(2))"))
    result = cli("trace", "model.py", "-o", "a.json", "--format", "json", "--ranks", "1")
    assert "hello" in result.err and result.out == Path("a.json").read_text()
    assert result.json[0]["traced_ranks"] == [1]
    assert "all_reduce(sum) tp" in cli("trace", "a.json").out
    cli("check", "model.py", "--update")
    assert cli("check", "a.json").code == cli("diff", GOLDEN, "a.json").code == 0
    assert "save it with --graphs" in cli("check", "a.json", "--graphs", "--update").err
    cli("trace", "model.py", "-o", "b.json", "--mesh", "tp=4")
    changed = cli("diff", "a.json", "b.json")
    assert changed.code == 1 and "from tp=2 to tp=4" in changed.out


@pytest.mark.extra
def test_settings_and_forbid(cli, write):
    write("model.py", tiny("a", body="torch.compile(lambda x: print(x + 1))(torch.ones(1))"))
    assert cli("trace", "model.py").code == 0
    assert cli("trace", "model.py", "--forbid", "graph-break").code == 1
    Path("pyproject.toml").write_text('[tool.meshtrace]\ngolden-dir="g"\nforbid=["graph-break"]')
    assert cli("trace", "model.py").code == 1
    assert cli("check", "model.py", "--update", "--allow", "graph-break").code == 0
    assert Path("g/model/a.golden").exists()
    Path("pyproject.toml").write_text("[tool.meshtrace]\nforbidd=[]")
    assert "Did you mean 'forbid'" in cli("trace", "model.py").err


def test_programs_in_a_package_and_from_factories(cli, write):
    write("pkg/__init__.py", "")
    write("pkg/base.py", tiny("a"))
    write("pkg/more.py", "from .base import a\nwide = meshtrace.program({'tp': 4})(a.build)")
    result = cli("trace", "pkg", "--format", "json", "--compile", "manual")
    assert [(t["origin"], t["program"]) for t in result.json] == [("base", "a"), ("more", "wide")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trace nowhere.py", "'nowhere.py' does not exist"),
        ("trace model.py::mpl", "choose from mlp"),
        ("trace model.py::nn", "is not a program"),
        ("trace empty.py", "has no program"),
        ("trace broken.py", 'broken.py", line 7'),
        ("trace model.py --mesh pp=2", "unknown axis of mlp's mesh 'pp'"),
        ("trace model.py --mesh tp", "--mesh takes axis=size"),
        ("trace model.py --ranks 5", "rank 5 is outside the mesh"),
        ("trace model.py --ranks x", "--ranks takes"),
        ("trace model.py --forbid breaks", "unknown warning 'breaks'"),
        ("trace model.py --allow 'recompile on x'", "`in MODULE`"),
        ("trace model.py --format xml", "unknown format 'xml'"),
        ("trace model.py -o model.py", "use a .json file"),
        ("diff model.py model.py", "diff takes goldens and saved traces"),
        ("diff a.golden b.golden", "a.golden: cannot read it"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, write, arguments, message):
    write("model.py", tiny("mlp"))
    write("empty.py", "")
    write("broken.py", "import no_such_module")
    result = cli(*shlex.split(arguments))
    assert (result.code, result.out) == (2, "")
    assert message in result.err and "/meshtrace/" not in result.err


def test_a_first_update_is_new_and_a_later_one_changed(cli, write):
    text = '@meshtrace.program({{"tp": 2}}, compile="manual")\ndef step(mesh): return dist.all_reduce, (torch.ones({}),)'
    verdicts = []
    for size in (1, 1, 2):
        write("model.py", text.format(size))
        verdicts.append(cli("check", "model.py", "--update").out.split()[0])
    assert verdicts == ["new", "ok", "changed"]
