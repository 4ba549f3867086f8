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
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from detrt.core.errors import DetrtError
from detrt.outputs.web.dashboard import Dashboard
from detrt.outputs.web.metrics import metrics

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_SHORTEST_TOKEN = 16
_FILES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}  # name and type, by path
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; style-src 'unsafe-inline'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Response(NamedTuple):
    status: HTTPStatus
    content_type: str
    body: bytes


def _text_response(status: HTTPStatus, text: str) -> _Response:
    return _Response(status, "text/plain", f"{text}\n".encode())


def _json_response(status: HTTPStatus, value: object) -> _Response:
    return _Response(status, "application/json", json.dumps(value).encode())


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
        path, _, query_text = self.path.partition("?")
        query = parse_qs(query_text.replace("+", "%2B"))  # a base64 token may hold a +
        response = self._refusal(path, query) or self._answer(path, query)
        self.send_response(response.status)
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.send_header("Content-Type", f"{response.content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(response.body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def _refusal(self, path: str, query: dict[str, list[str]]) -> _Response | None:
        """None if the request is allowed."""
        token = self.server.token
        if token:
            given = self.headers.get("Authorization", "").removeprefix("Bearer ") or query.get("token", [""])[0]
            if path == "/page.js" or hmac.compare_digest(given.encode(), token.encode()):
                return None
            return _text_response(HTTPStatus.UNAUTHORIZED, "Add ?token= and the value of DETRT_TOKEN to the address.")
        host = re.sub(r":\d+$", "", self.headers.get("Host", "localhost")).strip("[]").lower()
        if _is_loopback(host):  # any web site can point a name of its own at loopback
            return None
        return _text_response(HTTPStatus.FORBIDDEN, "Open this as localhost, or set DETRT_TOKEN.")

    def _answer(self, path: str, query: dict[str, list[str]]) -> _Response:
        dashboard = self.server.dashboard
        if path in _FILES:
            name, content_type = _FILES[path]
            return _Response(HTTPStatus.OK, content_type, Path(__file__).with_name(name).read_bytes())
        if path == "/state":
            return _json_response(HTTPStatus.OK, dashboard.state(query.get("seen", [])))
        if path == "/healthz":
            problems = dashboard.problems()
            status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
            return _json_response(status, {"healthy": not problems, "problems": problems})
        if path == "/metrics":
            return _Response(HTTPStatus.OK, "text/plain; version=0.0.4", metrics(dashboard))
        return _text_response(HTTPStatus.NOT_FOUND, "There are /, /healthz and /metrics.")

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since request lines may hold the token."""


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, dashboard: Dashboard, token: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.dashboard = dashboard
        self.token = token
        self.connections: set[Any] = set()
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


def _parse_address(address: str) -> tuple[str, int]:
    """The host, with an IPv6 one still in its brackets, and the port."""
    parts = re.fullmatch(r"(?:(?P<host>[\w.-]+|\[[\da-fA-F:.]+\]):)?(?P<port>\d{1,5})", address)
    if not parts or int(parts["port"]) > 65535:
        raise DetrtError(f"--web-address is {address}. Give a port or HOST:PORT, such as 0.0.0.0:8080.")
    return parts["host"] or "127.0.0.1", int(parts["port"])


def _token_for(host: str) -> str:
    """Only loopback may go without one."""
    token = os.environ.get("DETRT_TOKEN", "")
    if not token and _is_loopback(host.strip("[]")):
        return ""
    if not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},}}", token):
        raise DetrtError(
            f"The page on {host} needs a token of at least {_SHORTEST_TOKEN} ASCII characters, with no spaces. "
            "Set one: export DETRT_TOKEN=$(openssl rand -hex 16)"
        )
    return token


@contextmanager
def serving(dashboard: Dashboard, address: str) -> Iterator[str]:
    """`address` is [HOST:]PORT. Yields the page's URL."""
    host, port = _parse_address(address)
    token = _token_for(host)
    try:
        server = _Server(host.strip("[]"), port, dashboard, token)
    except OSError as error:
        raise DetrtError(f"Cannot serve on {address}: {error.strerror}. Choose another --web-address.") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="detrt-web", daemon=True).start()
        url = f"http://{host}:{server.server_address[1]}/"
        log.info("Watch at %s%s", url, "?token=$DETRT_TOKEN" if token else "")
        try:
            yield url
        finally:
            server.shutdown()
            for connection in list(server.connections):
                server.shutdown_request(connection)
