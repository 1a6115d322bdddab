import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def snapshot(folder):
    paths = (
        path for path in sorted(folder.rglob("*")) if path.name not in ("train.py", "model.py")
    )
    return {
        p: (
            p.lstat().st_mode,
            p.is_dir() or (p.lstat().st_mtime_ns, not p.is_file() or p.read_bytes()),
        )
        for p in paths
    }


@pytest.fixture
def leaves_all_as_it_was(tmp_path):
    for name in (
        *("runs/step-1/model.pt", "runs/step-2/model.pt", "log.txt"),
        *("ckpt/step_5000.pt", "hf/hub/my-run/model.pt"),
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("precious")
    (tmp_path / "latest").symlink_to("runs/step-2")
    (tmp_path / "helper.py").write_text("")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.execute("create table earlier (loss)")
    before = snapshot(tmp_path)
    yield
    assert snapshot(tmp_path) == before


class Mock(ThreadingHTTPServer):
    """A server on loopback. `pages` has the status, headers and body for a path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port, self.pages, self.heard, self.connections = self.server_address[1], {}, [], 0
        self.url = f"http://127.0.0.1:{self.port}"

    def verify_request(self, request, address):
        self.connections += 1
        return True


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.heard.append((self.command, self.path, self.headers.get("Authorization")))
        missing = (
            (404, {"X-Error-Code": "EntryNotFound"}, b"") if self.server.pages else (200, {}, b"")
        )
        status, headers, body = self.server.pages.get(self.path, missing)
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def new_mock():
    mocks = []

    def start():
        mocks.append(Mock())
        threading.Thread(target=mocks[-1].serve_forever, args=(0.02,), daemon=True).start()
        return mocks[-1]

    yield start
    for each in mocks:
        each.shutdown(), each.server_close()


@pytest.fixture
def mock(new_mock, monkeypatch):
    server = new_mock()
    monkeypatch.setenv("PORT", str(server.port))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return server
