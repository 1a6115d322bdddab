"""A proxy on loopback that passes reads on to the Hugging Face hub, and refuses all else.

The fenced process finds it in ``HF_ENDPOINT``. The gatekeeper starts it at the first connection, as
``python -m meshtrace.tracing.fence.hub SOCKET ROOT``, with the variables that say how to reach
the hub.
"""

import contextlib
import os
import re
import secrets
import shutil
import socket
import ssl
import sys
import time
import urllib.request
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin, urlsplit

from meshtrace.machine.files.refusals import Refusal, refusal_log

#: The one read that the hub's clients make by POST.
_LISTS_PATHS = re.compile(r"/api/(models|datasets|spaces)/([^/]+/){1,2}paths-info/[^?]+")
#: These headers are about one connection, and not about what it carries.
_OF_THE_CONNECTION = {"connection", "host", "keep-alive", "transfer-encoding"}
_TIMEOUT_SECONDS = 60


class _Proxy(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, root: str) -> None:
        super().__init__(listener.getsockname(), _Request, bind_and_activate=False)
        self.socket, self.root = listener, root
        self.hub = (os.getenv("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        #: The addresses on other hosts that the hub has pointed to, by the path that we gave out.
        self.elsewhere: dict[str, str] = {}
        certificates = ssl.create_default_context(cafile=os.getenv("REQUESTS_CA_BUNDLE") or None)
        # It has no handler for redirects and errors, so these go back to the client as they are.
        self.opener = urllib.request.OpenerDirector()
        self.opener.add_handler(urllib.request.ProxyHandler())
        self.opener.add_handler(urllib.request.HTTPHandler())
        self.opener.add_handler(urllib.request.HTTPSHandler(context=certificates))

    def through_us(self, url: str) -> str:
        """Return the address at which the client gets what is at ``url``."""
        if url.startswith(f"{self.hub}/"):
            return url.removeprefix(self.hub)
        self.elsewhere[path := f"/.elsewhere/{secrets.token_hex(8)}"] = url
        # By the other name for loopback, the client can tell that this is not the hub.
        return f"http://localhost:{self.server_address[1]}{path}"


class _Request(BaseHTTPRequestHandler):
    server: _Proxy

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _answer(self) -> None:
        path = self.path.partition("?")[0]
        lists_paths = self.command == "POST" and _LISTS_PATHS.fullmatch(path)
        if not path.startswith("/") or not (lists_paths or self.command in ("GET", "HEAD")):
            return self._refuse(f"write to the Hugging Face hub ({self.command} {path})")
        url = self.server.elsewhere.get(self.path, self.server.hub + self.path)
        dropped = _OF_THE_CONNECTION | (
            {"authorization"} if path in self.server.elsewhere else set()
        )
        headers = {key: value for key, value in self.headers.items() if key.lower() not in dropped}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) if lists_paths else None
        request = urllib.request.Request(url, body, headers, method=self.command)
        try:
            response = self.server.opener.open(request, timeout=_TIMEOUT_SECONDS)
        except (OSError, HTTPException) as error:
            return self._fail(HTTPStatus.BAD_GATEWAY, f"cannot reach {urlsplit(url)[1]}: {error}")
        with response, contextlib.suppress(OSError, HTTPException):
            self._pass_back(url, response)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def _pass_back(self, url: str, response: HTTPResponse) -> None:
        own = f"http://127.0.0.1:{self.server.server_address[1]}"
        self.send_response_only(response.status)
        for key, value in response.headers.items():
            if key.lower() == "location":
                value = self.server.through_us(urljoin(url, value))
            elif key.lower() == "link":  # It names the next page of a listing.
                value = value.replace(f"<{self.server.hub}/", f"<{own}/")
            if key.lower() not in _OF_THE_CONNECTION:
                self.send_header(key, value)
        self.end_headers()
        shutil.copyfileobj(response, self.wfile)

    def _refuse(self, action: str) -> None:
        refusal = Refusal("upload", action, None, None, "", time.monotonic_ns())
        refusal_log(self.server.root).append([refusal])
        self._fail(HTTPStatus.FORBIDDEN, f"meshtrace does not let a traced job {action}")

    def _fail(self, status: HTTPStatus, message: str) -> None:
        self.send_response_only(status)
        self.send_header("X-Error-Message", ascii(message)[1:-1])
        self.send_header("Content-Length", "0")
        self.end_headers()


if __name__ == "__main__":
    _Proxy(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]).serve_forever()
