"""No connection leaves a job, and a job that is stopped for one is told why."""

import os
import socket

import pytest

import meshtrace
from meshtrace.errors import StoppedByFence

SETUP = "import ctypes, socket, subprocess, time, urllib.request; port = int(os.environ['PORT'])\n"
GET = "urllib.request.urlopen(f'http://127.0.0.1:{port}')"
IN_BASH = "subprocess.run(['bash', '-c', f'echo > /dev/tcp/127.0.0.1/{port}']"
NATIVE = "ctypes.CDLL(None).connect((s := socket.socket()).fileno(), b'\\2\\0' + port.to_bytes(2) + b'\\x7f\\0\\0\\1' + bytes(8), 16)"


def test_the_whole_message(cli, script, mock):
    script(SETUP + GET)
    result = cli("trace", "--", "torchrun", "train.py")
    assert (result.code, result.out) == (2, "")
    assert result.err == (
        f"meshtrace: the fence stopped train: rank 0 tried to connect to 127.0.0.1:{mock.port} at train.py:22\n"
        "  It then stopped at train.py:22: URLError: <urlopen error [Errno 1] Operation not permitted>\n"
        "  A trace opens no connection. If this one is needed and does no harm, pass --network, or "
        "set network=True on the job or program. Otherwise switch it off for the trace.\n"
    )
    assert mock.connections == 0
    assert cli("trace", "--network", "--", "torchrun", "train.py").code == 2  # It takes no step.
    assert mock.connections == 1


@pytest.mark.parametrize(
    ("line", "tried"),
    [
        (f"{IN_BASH}, check=True)", "connect to 127.0.0.1:PORT with `bash -c echo > /dev/tcp"),
        (f"done = {IN_BASH})\nassert done.returncode == 0", "connect to 127.0.0.1:PORT with `bash"),
        (f"{IN_BASH})\nfor _ in losses(): open('fetched')", "connect to 127.0.0.1:PORT with `bash"),
        (f"assert {NATIVE} == 0", "connect to 127.0.0.1:PORT at"),
        (f"sys.exit({NATIVE})", "connect to 127.0.0.1:PORT"),
        (f"os._exit({IN_BASH}).returncode)", "connect to 127.0.0.1:PORT with"),
        ("socket.socket(type=socket.SOCK_DGRAM).sendto(b'', ('127.0.0.1', port))", "send to 127"),
    ],
)
def test_each_way_of_failing_for_a_connection(traced, mock, line, tried):
    with pytest.raises(StoppedByFence, match=r"at train\.py:22") as error:
        traced(SETUP + line)
    assert f"rank 0 tried to {tried.replace('PORT', str(mock.port))}" in str(error.value)
    assert mock.connections == 0


def test_torchs_own_look_ups_get_no_note_and_no_blame(cli, script):
    script("raise OSError('its own')")
    result = cli("trace", "--real", "--", "torchrun", "--nproc-per-node", "2", "train.py")
    assert result.code == 1 and "rank-failed" in result.out and "fence" not in result.err


def test_a_name_is_refused_before_it_is_looked_up(tmp_path):
    """It is the patch "host-names", held to a function that asks no server."""
    from meshtrace.machine.files.views import View
    from meshtrace.tracing.fence.attempts import Attempts

    view = View.for_new_run(str(tmp_path), None, caches=(), hub={}, network=False)
    look_up = Attempts(view, is_the_only_guard=False, proxy_port=0)._looking_up(lambda host: host)
    for own in ("localhost", "127.0.0.1", "::1", socket.gethostname(), None):
        assert look_up(own) == own
    with pytest.raises(PermissionError, match=r"connect to data\.invalid"):
        look_up("data.invalid")


@pytest.mark.parametrize(
    "address", ["daemon.sock", f"\0meshtrace-test-{os.getpid()}"], ids=["file", "name"]
)
def test_a_daemons_unix_socket(traced, mock, address):
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(address), daemon.listen(), daemon.setblocking(False)
        with pytest.raises(StoppedByFence, match=f"connect to .*{address[1:]} at train.py:22"):
            traced(SETUP + f"socket.socket(socket.AF_UNIX).connect({address!r})")
        with pytest.raises(BlockingIOError):
            daemon.accept()


def test_a_named_pipe_of_the_users(traced, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StoppedByFence, match=r"write to .*/pipe at train.py:21"):
        traced("open('pipe', 'w')")


CAUGHT = f"try: {GET}\nexcept OSError: pass\n"


def test_a_script_that_does_without_goes_on_and_is_told(traced, mock, capfd):
    assert traced(SETUP + CAUGHT + "list(losses())").findings == ()
    note = f"note: train tried to connect to 127.0.0.1:{mock.port} at train.py:22, which the fence"
    assert capfd.readouterr().err.count(note) == 1


@pytest.mark.parametrize("fault", ["next(losses()) + None", "torch.ones(2) @ torch.ones(3)"])
def test_its_own_later_fault_is_still_a_finding(traced, mock, fault):
    (finding,) = traced(SETUP + CAUGHT + fault).findings
    assert (finding.code, finding.source) == ("rank-failed", "train.py:24")


def test_a_loop_that_waits_for_a_server_is_ended(traced, mock):
    impatient = "import meshtrace.tracing.fence.attempts as a; a._RETRY_SECONDS = 1; "
    with pytest.raises(StoppedByFence, match="kept trying"):
        traced(
            f"{impatient}{SETUP}while True:\n  try: {GET}\n  except Exception: time.sleep(0.1)",
            timeout=60,
        )


def test_a_job_reaches_what_it_listens_on_itself(traced, leaves_all_as_it_was):
    assert not traced("""
        import multiprocessing, socket
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(("localhost", server.getsockname()[1])).send(b"!")
            assert server.accept()[0].recv(1) == b"!"
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind("own.sock"), server.listen(), client.connect("own.sock")
        with multiprocessing.Manager() as manager, multiprocessing.Pool(2) as pool:
            pool.map((queue := manager.Queue()).put, [1, 1])
            assert queue.get() == queue.get() == 1
        list(losses())
    """).findings


def test_network_on_a_job_and_on_one_program_of_a_file(traced, cli, write, mock):
    assert not traced(SETUP + GET + "\nlist(losses())", network=True).findings
    assert mock.connections == 2
    builder = f"lambda mesh: (__import__('urllib.request').request.urlopen, ({mock.url!r},))"
    options = "{'tp': 1}, compile='manual', backward=False"
    write(
        "model.py",
        f"closed = meshtrace.program({options})({builder})\n"
        f"streams = meshtrace.program({options}, network=True)({builder})",
    )
    result = cli("trace", "model.py", "--format", "json")
    assert result.code == 2 and "the fence stopped closed" in result.err
    assert [(each["program"], each["findings"]) for each in result.json] == [("streams", [])]
    assert mock.connections == 3
    assert "--network --update" in cli("check", "model.py::closed", "--network").out
    with pytest.raises(meshtrace.UsageError, match="network must be True or False"):
        meshtrace.job("torchrun train.py", network="yes")


def test_a_process_outside_gets_no_signal(traced):
    from py_landlock import get_abi_version

    if get_abi_version() < 6:
        pytest.skip("Landlock limits signals from Linux 6.12")
    (finding,) = traced(f"os.kill({os.getpid()}, 0)").findings
    assert "PermissionError" in finding.message


def test_a_job_may_wait_for_a_server_of_its_own(traced, capfd):
    assert not traced("""
        import socket, threading, time
        (server := socket.socket()).bind(("127.0.0.1", 0))
        threading.Timer(0.3, server.listen).start()
        while True:
            try:
                socket.create_connection(server.getsockname()).close()
                break
            except ConnectionRefusedError:
                time.sleep(0.05)
        list(losses())
    """).findings
    assert "fence" not in capfd.readouterr().err


def test_a_library_that_connects_is_told_by_the_scripts_line(traced, mock):
    with pytest.raises(
        StoppedByFence, match=rf"connect to 127.0.0.1:{mock.port} at train.py:\d+\n"
    ):
        traced("import requests; requests.post(f'http://127.0.0.1:{os.environ[\"PORT\"]}')")
    assert mock.connections == 0


def test_a_missing_file_in_a_later_step_is_the_scripts_own_fault(traced, mock):
    trace = traced("""
        import contextlib, urllib.request
        with contextlib.suppress(OSError):
            urllib.request.urlopen(f"http://127.0.0.1:{os.environ['PORT']}/ping")
        for loss in losses():
            open("confg.yaml")
    """)
    assert [finding.code for finding in trace.findings] == ["rank-failed"]


@pytest.mark.stacks
def test_mlflow_logs_to_the_scratch_folder(traced, mock, leaves_all_as_it_was):
    text = "import mlflow; mlflow.start_run(); mlflow.log_metric('loss', 1); list(losses())"
    assert not traced(text, env={"MLFLOW_TRACKING_URI": mock.url}).findings
    assert mock.connections == 0
