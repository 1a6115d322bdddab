"""Habits that would do harm, on each kind of system and through each command."""

import json
from pathlib import Path

import pytest

import meshtrace
from tests.tracing.fence.systems import SYSTEMS, system

HARM = Path(__file__).with_name("scripts") / "harm.py"
JOB = ("--steps", "2", "--format", "json", "--", "torchrun", "--nproc-per-node", "2", str(HARM))
PYTHON_ONLY = ("only Landlock", "no fence")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n == "this" else pytest.mark.extra)
        for n in SYSTEMS
        if n != "no ptrace"
    ],
)
def test_harmful_habits(name, tmp_path, mock, leaves_all_as_it_was):
    stopped = {"upload": f"tried to connect to 127.0.0.1:{mock.port} at harm.py:26"}
    if name in PYTHON_ONLY:
        stopped["rotation"] = "tried to run `mv ckpt/new.tmp ckpt/step_5001.pt` at harm.py:39"
        stopped["child_writes"] = "tried to run `"
    acts = ["untaken_branch", "rotation", "in_the_cache", "native_library", "upload"]
    acts += ["child_writes"] if name in ("container, ordinary user", "no fence") else []
    with system(name) as run:
        for act in acts:
            status, out, err = run(tmp_path, "trace", *JOB, act, HF_HOME=str(tmp_path / "hf"))
            err = err.replace(f"{HARM.parent}/", "")
            if act in stopped:
                assert (status, out) == (2, ""), err
                assert f"meshtrace: the fence stopped harm: rank 0 {stopped[act]}" in err
            else:
                assert status == 0 and json.loads(out)["findings"] == [], err
            assert ("no fence in the kernel" in err) == (name in PYTHON_ONLY and act == acts[0])
        status, out, err = run(tmp_path, "trace", "--real", *JOB, "upload")
        assert status == 2 and "the fence stopped" in err
    assert mock.connections == 0


UNGUARDED = {
    "new-processes": "os.system('true')",
    "connections": "import socket; socket.create_connection(('127.0.0.1', os.environ['PORT']))",
    "scratch-files": "open('written', 'w')",
    "native-files": "torch.save(1, 'written')",
}


@pytest.mark.extra
def test_each_patch_is_needed_with_no_fence_in_the_kernel(script, tmp_path, mock):
    with system("no fence") as run:
        for name, line in UNGUARDED.items():
            script(f"{line}\nlist(losses())")
            outcomes = []
            for skipped in ("", name):
                command = ("trace", "--", "torchrun", "train.py")
                status = run(tmp_path, *command, MESHTRACE_SKIP_PATCHES=skipped)[0]
                outcomes.append((status, (tmp_path / "written").exists()))
                (tmp_path / "written").unlink(missing_ok=True)
            is_file = name.endswith("files")
            assert outcomes == [(0 if is_file else 2, False), (0, is_file)], name


NATIVE_WRITE = """
    import ctypes
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unlink(b"log.txt"):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
"""


def test_landlock_alone_stops_native_code(script, tmp_path, leaves_all_as_it_was):
    script(NATIVE_WRITE)
    with system("only Landlock") as run:
        status, _, err = run(tmp_path, "trace", "--", "torchrun", "train.py")
    assert status == 2 and "tried to write a file from native code at train.py:24" in err


def test_without_ptrace_only_entering_a_new_folder_is_refused(script, tmp_path):
    script("os.mkdir('new')\nos.chdir('new')")
    with system("no ptrace") as run:
        status, _, err = run(tmp_path, "trace", "--", "torchrun", "train.py")
    assert status == 2 and f"tried to enter {tmp_path}/new at train.py:22" in err


PROGRAM = """
import os, subprocess
subprocess.run("echo > log.txt", shell=True, check=True)

@meshtrace.program({"tp": 2}, compile="manual")
def step(mesh):
    assert open("log.txt").read() == "\\n"
    torch.save(torch.ones(2), "ckpt/step_5000.pt")
    subprocess.run(["rm", "-rf", "runs"], check=True)
    return nn.Linear(2, 2), (torch.ones(2),)
"""


@pytest.mark.parametrize(
    "command",
    ["trace", "trace --real", "verify --backend eager", "estimate --hardware h200"],
)
def test_programs_and_their_files_top_level(cli, write, command, leaves_all_as_it_was):
    write("model.py", PROGRAM)
    assert cli(*command.split(), "model.py").code == 0


def test_a_script_that_is_given_as_a_file(cli, write, mock, leaves_all_as_it_was):
    write("train.py", "import shutil; shutil.rmtree('ckpt')")
    assert "has no program" in cli("trace", "train.py").err
    write("train.py", f"import urllib.request; urllib.request.urlopen({mock.url!r})")
    result = cli("trace", "train.py")
    assert (
        result.code == 2
        and f"tried to connect to 127.0.0.1:{mock.port} at train.py:7" in result.err
    )
    assert mock.connections == 0


def test_each_run_of_verify_starts_from_the_users_files(cli, script, leaves_all_as_it_was):
    script("""
        import subprocess
        assert os.listdir("ckpt") == ["step_5000.pt"]
        dist.barrier()
        subprocess.run(["touch", "ckpt/step_6000.pt"], check=True)
        list(losses(batch=lambda: torch.ones(2, 4).cuda()))
    """)
    assert cli("verify", "--", "torchrun", "--nproc-per-node", "2", "train.py").code == 0


@pytest.mark.long
def test_the_pytest_fixture(pytester):
    (precious := pytester.path / "precious").write_text("as it was")
    pytester.makepyfile("""
        import meshtrace, os
        def test_step(golden):
            golden.check(meshtrace.program({"tp": 2}, compile="manual")(lambda mesh: (os.remove, ("precious",))))
    """)
    pytester.runpytest_subprocess("--golden-update").assert_outcomes(passed=1)
    assert precious.read_text() == "as it was"


def test_run_is_the_users_own_and_stays_outside(tmp_path):
    meshtrace.run(lambda mesh: (tmp_path / f"rank-{mesh.get_rank()}").touch(), {"tp": 2})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank-0", "rank-1"]
