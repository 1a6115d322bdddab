import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from meshtrace.tracing.processes.openings import opening_imports

PROGRAM = """
import json, helper
@meshtrace.program({{"tp": 2}}, compile="manual")
def {name}(mesh):
    return lambda: dist.all_reduce(torch.ones({size})), ()
"""
SCRIPT = """
dist.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(nn.Linear(int(open("width.txt").read()), 1, bias=False))
model(torch.ones(model.module.in_features)).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""


def test_each_edit_runs_what_read_the_file_and_nothing_outlives_the_watch(write, tmp_path):
    helper, width = tmp_path / "helper.py", tmp_path / "width.txt"
    helper.write_text("SIZE = 1\n"), width.write_text("3")
    write("first.py", PROGRAM.format(name="first", size="helper.SIZE"))
    write("_train.py", SCRIPT)
    write("jobs.py", 'train = meshtrace.job("torchrun --nproc-per-node 1 _train.py")')
    command = [sys.executable, "-m", "meshtrace", "trace", ".", "--watch", "--format", "json"]
    process = subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )

    def answers():
        """Each workload that ran, with the size of its last collective; or an error's text."""
        found = []
        while not (line := process.stdout.readline()).startswith("watching"):
            assert line, "the watch has ended"
            if line.startswith("{"):
                trace = json.loads(line)
                call = trace["schedules"][0]["collectives"][-1]
                found.append((trace["program"], call["inputs"][0]["shape"][0]))
            elif line.startswith("meshtrace: "):
                found.append(line)
        return found

    (watchdog := threading.Timer(180, process.kill)).start()
    with process:
        try:
            assert answers() == [("first", 1), ("train", 3)]
            # The same length and the same time, which cached bytecode would take for no edit.
            before = helper.stat().st_mtime_ns
            helper.write_text("SIZE = 2\n"), os.utime(helper, ns=(before, before))
            assert answers() == [("first", 2)]
            width.write_text("5")
            assert answers() == [("train", 5)]
            helper.write_text("SIZE = (\n")
            assert "SyntaxError" in answers()[0]
            # This one is edited again while it runs.
            helper.write_text("import time; SIZE = 6; open('ran', 'w'); time.sleep(1)\n")
            while not (tmp_path / "ran").exists() and process.poll() is None:
                time.sleep(0.01)
            helper.write_text("SIZE = 7\n")
            assert answers() + answers() == [("first", 6), ("first", 7)]
            write("second.py", PROGRAM.format(name="second", size=9))
            assert answers() == [("second", 9)]
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            watchdog.cancel()
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[0] and process.returncode == 130
    assert children and not psutil.wait_procs(children, 20)[1]


def test_what_cannot_be_watched_is_refused(cli):
    assert "does not exist" in cli("check", "nowhere.py", "--watch").err
    assert "--prune" in cli("check", ".", "--watch", "--prune").err


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An installed package that counts its imports."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    counting = f"import os; os.environ['SLOW'] = '1'; open({str(tmp_path / 'imports')!r}, 'a').write('x')\n"
    (folder / "slow.py").write_text(counting + "SIZE = 2\n")
    return folder / "slow.py"


def test_opening_imports_stay_loaded_until_their_files_change(cli, package):
    Path("model.py").write_text(
        "import os, slow, torch, meshtrace, torch.distributed as dist\n"
        + PROGRAM.format(name="step", size="slow.SIZE * int(os.environ['SLOW'])").replace(
            ", helper", ""
        )
    )

    def traced():
        return cli("trace", "model.py", "--ranks", "0", "--format", "json").json

    assert traced() == (first := traced()) and Path("imports").read_text() == "x"
    package.write_text(package.read_text().replace("= 2", "= 30"))
    changed = traced()
    assert json.dumps(changed).count("[30]") == json.dumps(first).count("[2]") > 0
    assert traced() == changed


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
        assert opening_imports(tmp_path / "model.py") == expected
