import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from meshtrace.tracing.processes.leading_imports import leading_imports

PROGRAM = """
import json, helper
@meshtrace.program({{"tp": 2}}, compile="manual")
def {name}(mesh):
    return lambda: dist.all_reduce(torch.ones({size})), ()
"""
SCRIPT = """
dist.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(nn.Linear(int(open("width.txt").read()), 1, bias=False).cuda())
model(torch.ones(model.module.in_features).cuda()).sum().backward()
torch.optim.SGD(model.parameters()).step()
open("width.txt", "w").write("99")
"""


@contextmanager
def watching(folder, *arguments):
    """Gives a function that waits for the next round. Nothing may outlive the watch."""
    process = subprocess.Popen(
        [sys.executable, "-m", "meshtrace", *arguments, "--watch", "--format", "json"],
        cwd=folder,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )

    def answers(while_it_runs=None):
        """Each workload that ran, with the size of its last collective; or an error's text."""
        found = []
        while not (line := process.stdout.readline()).startswith("watching"):
            assert line, "the watch has ended"
            if line == "running\n" and while_it_runs:
                while_it_runs()
            elif line.startswith("{"):
                trace = json.loads(line)
                call = trace["schedules"][0]["collectives"][-1]
                codes = (each["code"] for each in trace["findings"] if each["severity"] == "error")
                found.append((trace["program"], call["inputs"][0]["shape"][0], *codes))
            elif line.startswith("meshtrace: "):
                found.append(line)
        return found

    (watchdog := threading.Timer(180, process.kill)).start()
    with process:
        try:
            yield answers
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            watchdog.cancel()
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[0] and process.returncode == 130
    assert children and not psutil.wait_procs(children, 20)[1]


SLOW_HELPER = "import time; SIZE = {size}; print('running', flush=True); time.sleep(1)\n"


def test_each_edit_runs_what_read_the_file(write, tmp_path):
    helper, width = tmp_path / "helper.py", tmp_path / "width.txt"
    helper.write_text("SIZE = 1\n"), width.write_text("3")
    write("first.py", PROGRAM.format(name="first", size="helper.SIZE"))
    write("_train.py", SCRIPT)
    write("jobs.py", 'job = meshtrace.job("torchrun --nproc-per-node 1 _train.py", name="train")')
    with watching(tmp_path, "trace", ".") as answers:
        assert answers() == [("first", 1), ("train", 3)]
        # The same length and the same time, which cached bytecode would take for no edit.
        before = helper.stat().st_mtime_ns
        helper.write_text("SIZE = 2\n"), os.utime(helper, ns=(before, before))
        assert answers() == [("first", 2)]
        for size in (4, 5):
            width.write_text(str(size))
            assert answers() == [("train", size)]
        helper.write_text("SIZE = (\n")
        assert "SyntaxError" in answers()[0]
        helper.write_text(SLOW_HELPER.format(size=6))
        assert answers(lambda: helper.write_text("SIZE = 7\n")) == [("first", 6)]
        assert answers() == [("first", 7)]
        write("second.py", PROGRAM.format(name="second", size=9))
        assert answers() == [("second", 9)]


LOOKS_AROUND = """
import glob
try:
    from parts.extra import EXTRA
except ImportError:
    EXTRA = 0
with open("count.txt", "r+") as file:
    SIZE = int(file.read()) + len(glob.glob("shards/*")) + EXTRA
    file.write(" ")
"""


@pytest.mark.extra
def test_files_that_appear_and_files_that_a_program_writes_back(write, tmp_path):
    (tmp_path / "parts").mkdir(), (tmp_path / "shards").mkdir()
    (tmp_path / "helper.py").write_text(LOOKS_AROUND), (tmp_path / "count.txt").write_text("1")
    write("first.py", PROGRAM.format(name="first", size="helper.SIZE"))
    with watching(tmp_path, "trace", "first.py") as answers:
        assert answers() == [("first", 1)]
        for file, text, size in [
            ("count.txt", "2", 2),
            ("shards/a", "", 3),
            ("parts/extra.py", "EXTRA = 10", 13),
        ]:
            (tmp_path / file).write_text(text)
            assert answers() == [("first", size)]


@pytest.mark.long
def test_goldens_and_settings_are_watched_too(cli, write, tmp_path):
    (helper := tmp_path / "helper.py").write_text("SIZE = 1\n")
    write("first.py", PROGRAM.format(name="first", size=1))
    write("second.py", PROGRAM.format(name="second", size=2).replace(", helper", ""))
    assert cli("check", ".", "--update").code == 0
    golden, settings = tmp_path / "golden_graphs/second/second.golden", tmp_path / "pyproject.toml"
    with watching(tmp_path, "check", ".") as answers:
        assert answers() == [("first", 1), ("second", 2)]
        changed = golden.read_text().replace("[2]", "[3]")
        helper.write_text(SLOW_HELPER.format(size=1))
        both = [("first", 1), ("second", 2, "golden-changed")]
        assert answers(lambda: golden.write_text(changed)) + answers() == [("first", 1), *both]
        settings.write_text("[tool.meshtrace]\nranks = ")
        assert "pyproject.toml" in answers()[0]
        settings.unlink()
        assert answers() == both


def test_what_cannot_be_watched_is_refused(cli):
    assert "does not exist" in cli("check", "nowhere.py", "--watch").err
    assert "--prune" in cli("check", ".", "--watch", "--prune").err


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An installed package with a number that each import draws again."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    drawing = "import os; os.environ['SLOW'] = '1'; DRAWN = int.from_bytes(os.urandom(4))\n"
    (folder / "slow.py").write_text(drawing + "SIZE = 2\n")
    return folder / "slow.py"


def test_opening_imports_stay_loaded_until_their_files_change(cli, package):
    Path("model.py").write_text(
        "import os, slow, torch, meshtrace, torch.distributed as dist\n"
        + PROGRAM.format(
            name="step", size="slow.SIZE * int(os.environ['SLOW']), slow.DRAWN"
        ).replace(", helper", "")
    )

    def traced():
        return cli("trace", "model.py", "--ranks", "0", "--format", "json").json

    assert traced() == (first := traced())
    package.write_text(package.read_text().replace("= 2", "= 30"))
    changed = traced()
    assert json.dumps(changed).count("[30,") == json.dumps(first).count("[2,") > 0
    assert traced() == traced()


def test_only_imports_before_any_code_of_the_users_are_made_early(package, tmp_path):
    (tmp_path / "own.py").touch()
    for text, expected in [
        (
            '"""About."""\nimport os\nfrom slow import SIZE\nx = 1\nimport json',
            "import os\nfrom slow import SIZE",
        ),
        ("import os\nos.environ['A'] = ''\nimport slow", ""),
        ("import own\nimport slow", ""),
        ("import torch, os", ""),
        ("import slow\n(", ""),
    ]:
        (tmp_path / "model.py").write_text(text)
        assert leading_imports(tmp_path / "model.py") == expected
