"""Serves the dashboard over HTTP, read-only."""

import hmac
import ipaddress
import json
import logging
import os
import re
import socket
import socketserver
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from detrt.core.errors import DetrtError
from detrt.outputs.web.dashboard import Dashboard
from detrt.outputs.web.metrics import metrics

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_SHORTEST_TOKEN = 16
_FILES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; style-src 'unsafe-inline'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    protocol_version = "HTTP/1.1"
    timeout = 15  # a viewer that stops reading is dropped
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        status, kind, body = self._answer(path, parse_qs(query.replace("+", "%2B")))  # as in a base64 token
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": f"{kind}; charset=utf-8", "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path: str, query: dict[str, list[str]]) -> tuple[int, str, bytes]:
        dashboard, token = self.server.dashboard, self.server.token
        given = self.headers.get("Authorization", "").removeprefix("Bearer ") or query.get("token", [""])[0]
        host = re.sub(r":\d+$", "", self.headers.get("Host", "localhost")).strip("[]").lower()
        if token and path != "/page.js" and not hmac.compare_digest(given.encode(), token.encode()):
            return 401, "text/plain", b"Add ?token= and the value of DETRT_TOKEN to the address.\n"
        if not token and not _is_loopback(host):  # any web site can point a name of its own at loopback
            return 403, "text/plain", b"Open this as localhost, or set DETRT_TOKEN.\n"
        if path in _FILES:
            return 200, _FILES[path][1], Path(__file__).with_name(_FILES[path][0]).read_bytes()
        if path == "/state":
            return 200, "application/json", json.dumps(dashboard.state(query.get("seen", []))).encode()
        if path == "/healthz":
            problems = dashboard.problems()
            report = {"healthy": not problems, "problems": problems}
            return 503 if problems else 200, "application/json", json.dumps(report).encode()
        if path == "/metrics":
            return 200, "text/plain; version=0.0.4", metrics(dashboard)
        return 404, "text/plain", b"There are /, /healthz and /metrics.\n"

    def log_message(self, format: str, *args: Any) -> None:
        """Request lines may hold the token."""


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, dashboard: Dashboard, token: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.dashboard, self.token, self.connections = dashboard, token, set[Any]()
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self.connections.add(request)
        return len(self.connections) <= MAX_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a viewer that leaves is no fault
            log.exception("The web page failed.")


@contextmanager
def serving(dashboard: Dashboard, address: str) -> Iterator[str]:
    """`address` is [HOST:]PORT. Yields the page's URL."""
    parts = re.fullmatch(r"(?:([\w.-]+|\[[\da-fA-F:.]+\]):)?(\d{1,5})", address)
    if not parts or int(parts[2]) > 65535:
        raise DetrtError(f"--web-address is {address}. Give a port or HOST:PORT, such as 0.0.0.0:8080.")
    shown, token = parts[1] or "127.0.0.1", os.environ.get("DETRT_TOKEN", "")
    host = shown.strip("[]")
    if (token or not _is_loopback(host)) and not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},}}", token):
        raise DetrtError(
            f"The page on {shown} needs a token of at least {_SHORTEST_TOKEN} ASCII characters, with no spaces. "
            "Set one: export DETRT_TOKEN=$(openssl rand -hex 16)"
        )
    try:
        server = _Server(host, int(parts[2]), dashboard, token)
    except OSError as error:
        raise DetrtError(f"Cannot serve on {address}: {error.strerror}. Choose another --web-address.") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="detrt-web", daemon=True).start()
        url = f"http://{shown}:{server.server_address[1]}/"
        log.info("Watch at %s%s", url, "?token=$DETRT_TOKEN" if token else "")
        try:
            yield url
        finally:
            server.shutdown()
            for connection in list(server.connections):
                server.shutdown_request(connection)
