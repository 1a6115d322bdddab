"""The forks that try other values reach nothing, and are still followed past their alerts."""

import pytest

from tests.builders import codes

ALERTS = """
    import ctypes, http.client, math, mmap, socket, ssl, subprocess, urllib.request
    port = int(os.environ["PORT"])
    def alert():
        subprocess.run(["bash", "-c", f"echo > /dev/tcp/127.0.0.1/{port}"], check=True)
        os.system(f"bash -c 'echo > /dev/tcp/127.0.0.1/{port}'")
        urllib.request.urlopen(f"http://127.0.0.1:{port}", b"diverged")
        urllib.request.urlopen(f"https://127.0.0.1:{port}", b"diverged")
        libc, address = ctypes.CDLL(None), b"\\2\\0" + port.to_bytes(2) + b"\\x7f\\0\\0\\1" + bytes(8)
        libc.connect(libc.socket(2, 1, 0), address, 16)
        libc.system(f"bash -c 'echo > /dev/tcp/127.0.0.1/{port}'".encode())
    for loss in losses(batch=lambda: torch.ones(2, 4).cuda() * rank):
        if not math.isfinite(loss.item()):
            alert()
"""


@pytest.mark.parametrize(
    ("then", "found"),
    [("pass", []), ("raise OSError", []), ("dist.barrier()", ["divergent-branch"])],
)
def test_an_alert_reaches_nobody_even_with_the_network(traced, mock, then, found):
    trace = traced(f"{ALERTS}            {then}", network=True)
    assert (codes(trace), mock.connections) == (found, 0)


def test_a_trial_is_followed_past_an_alert_only_with_its_patch(traced, mock, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "trial-forks")
    assert "divergent-branch" not in codes(traced(f"{ALERTS}            dist.barrier()"))
    assert mock.connections == 0


def test_a_branch_that_cannot_be_followed_is_not_passed_in_silence(traced):
    trace = traced("""
        import math, multiprocessing
        for loss in losses(batch=lambda: torch.ones(2, 4).cuda() * rank):
            if not math.isfinite(loss.item()):
                multiprocessing.Process(target=print).start()
                dist.barrier()
    """)
    assert codes(trace) == ["value-dependent"]


@pytest.mark.extra
def test_a_rank_that_starts_later_sees_no_trials_files(traced, leaves_all_as_it_was):
    trace = traced(
        """
        import math, numpy, tempfile
        note = os.path.join(tempfile.gettempdir(), "meshtrace-test-note")
        if rank == 0:
            open(note, "w").write("fine")
            state = numpy.memmap("state", mode="w+", shape=1)
        dist.broadcast_object_list([0])
        if rank == 5:
            assert open(note).read() == "fine" and open("state", "rb").read() == b"\\0"
            dist.barrier()
        for loss in losses():
            if not math.isfinite(loss.item()) and rank == 0:
                open(note, "a").write("!")
                state[0] = 1
        """,
        "--nproc-per-node 8",
    )
    assert 5 in trace.traced_ranks and "rank-failed" not in codes(trace)
    assert "rank-mismatch" in codes(trace)  # It got past its check.


def test_nor_is_one_that_uses_a_connection_which_was_already_open(traced, mock):
    trace = traced(
        """
        import http.client, math
        (connection := http.client.HTTPConnection("127.0.0.1", int(os.environ["PORT"]))).connect()
        for loss in losses(batch=lambda: torch.ones(2, 4).cuda() * rank):
            if not math.isfinite(loss.item()):
                connection.request("POST", "/alert")
                dist.barrier()
        """,
        network=True,
    )
    assert (codes(trace), mock.heard) == (["value-dependent"], [])
