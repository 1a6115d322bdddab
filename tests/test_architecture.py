"""The rules of docs/architecture.md that import-linter cannot express."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest

import meshtrace
from tests.builders import ROOT

PACKAGE = ROOT / "meshtrace"
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}


def private_names(source):
    """Private modules and names of torch's that are imported, or reached from an imported name."""
    tree, imported, used = ast.parse(source), set(), []
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if path.split(".")[0] == "torch":
                imported.add(alias.asname or alias.name.split(".")[0])
                used.append(path)
    chains = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    used += (chain for chain in chains if chain.split(".")[0] in imported)
    return {
        path for path in used if any(p[0] == "_" and not p.endswith("__") for p in path.split("."))
    }


def test_torchs_private_names_come_through_one_folder():
    assert private_names("import torch.a._b\nfrom torch import c as d\nd._e, d.f, g._h") == {
        "torch.a._b",
        "d._e",
    }
    found = {
        path: private_names(text) for path, text in SOURCES.items() if path.parts[0] != "_torch"
    }
    assert {path: names for path, names in found.items() if names} == {}


def test_no_module_is_named_like_a_public_function():
    assert [path for path in SOURCES if path.stem in meshtrace.__all__] == []


ANALYSIS = """
from meshtrace.capture import events
from meshtrace.capture.stream import Observer

class Narrator(Observer):
    def say(self, text):
        self.stream.report("narrated", text)

    def on_module(self, event: events.ModuleEntered) -> None:
        self.say(f"module {event.name}")

    def on_op(self, event: events.OpRan) -> None:
        if "relu" in str(event.op):
            self.say("op relu")

    def on_call(self, event: events.CallStarted) -> None:
        self.say(f"call {event.collectives[0].kind}")

    def on_wait(self, event: events.Waited) -> None:
        self.say(f"wait {event.index}")

    def on_read(self, event: events.ValueRead) -> None:
        self.say(f"read {event.tensor.dtype}")
"""
MODEL = """
@meshtrace.program({"tp": 2}, compile="manual", tensors="real")
def step(mesh):
    def run(model, x):
        y = model(x).sum()
        dist.all_reduce(y.detach(), async_op=True).wait()
        return y.item()
    return run, (nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2))
"""


@pytest.mark.extra
def test_an_analysis_is_one_new_file_and_one_list(tmp_path, write):
    copy = shutil.copytree(PACKAGE, tmp_path / "site/meshtrace")
    (copy / "loop_checks/narrator.py").write_text(ANALYSIS)
    with open(copy / "api/observers.py", "a") as listed:
        listed.write('TRACING += (lazy("loop_checks.narrator:Narrator"),)')
    write("model.py", MODEL)
    done = subprocess.run(
        [sys.executable, "-m", "meshtrace", "trace", "model.py", "--format", "json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(copy.parent)},
        capture_output=True,
    )
    assert [finding["message"] for finding in json.loads(done.stdout)["findings"]] == [
        "module ",
        "module 0",
        "module 1",
        "op relu",
        "call all_reduce",
        "wait 0",
        "read torch.float32",
    ]
