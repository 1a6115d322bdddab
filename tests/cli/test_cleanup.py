import os
import signal
import subprocess
import sys
import time

import pytest


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def eventually(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.1)
    return False


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, -1), (signal.SIGKILL, -9)],
)
def test_nothing_outlives_the_command(write, tmp_path, number, status):
    write(
        "model.py",
        """
        import os, subprocess, time
        server = os.getppid()
        @meshtrace.program({"tp": 2}, compile="manual")
        def stuck(mesh):
            def step():
                helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
                open("written", "w")
                os.write(2, f"pids {server} {os.getppid()} {os.getpid()} {helper.pid}\\n".encode())
                time.sleep(600)
            return step, ()
        """,
    )
    (scratch := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "meshtrace", "check", "model.py", "--real", "--update"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        lines = (line.split()[1:] for line in process.stderr if line.startswith(b"pids"))
        pids = set(map(int, next(lines) + next(lines)))
        assert list(scratch.glob("meshtrace*"))
        assert len(pids) == 6 and all(map(alive, pids))
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    assert eventually(lambda: not any(map(alive, pids)))
    assert eventually(lambda: not list(scratch.glob("meshtrace*")))
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    assert not (tmp_path / "golden_graphs").exists()


def test_an_update_refuses_ranks_that_disagree(cli, write, tmp_path):
    write(
        "model.py",
        "step = meshtrace.program({'tp': 2}, compile='manual')(lambda mesh: ((lambda: dist.get_rank() or dist.barrier()), ()))",
    )
    result = cli("check", "model.py", "--update")
    assert result.code == 1 and "rank-mismatch" in result.out
    assert not (tmp_path / "golden_graphs").exists()
