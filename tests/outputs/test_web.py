import json
import socket
import time

import pytest

from detrt.core.errors import DetrtError
from detrt.outputs.web import dashboard as dashboard_module
from detrt.outputs.web.dashboard import Dashboard
from detrt.outputs.web.server import serving
from tests.support.results import TOKEN, get, result


@pytest.fixture
def dashboard(monkeypatch):
    monkeypatch.delenv("DETRT_TOKEN", raising=False)
    first = result(0)
    first.status.connect()
    dashboard = Dashboard([first.status], [])
    dashboard.post(first)
    return dashboard


def test_with_a_token_nothing_is_told_without_it(dashboard, monkeypatch):
    monkeypatch.setenv("DETRT_TOKEN", TOKEN)
    with serving(dashboard, "0") as url:
        for path in "", "state", "healthz", "metrics":
            assert get(url + path)[0] == get(f"{url}{path}?token=wrong%C3%A9")[0] == 401
            assert get(f"{url}{path}?token={TOKEN}")[0] == get(url + path, Authorization=f"Bearer {TOKEN}")[0] == 200


def test_with_no_token_it_answers_only_to_loopbacks_names(dashboard):
    with serving(dashboard, "0") as url:
        assert url.startswith("http://127.0.0.1:")
        assert [get(url, Host=host)[0] for host in ("localhost:9", "[::1]:9", "example.org")] == [200, 200, 403]
        with pytest.raises(DetrtError, match="Address already in use"), serving(dashboard, url[7:-1]):
            pass


def test_health_names_a_lost_camera_and_a_stuck_detector(dashboard):
    (status,) = dashboard.statuses
    with serving(dashboard, "0") as url:
        assert get(f"{url}healthz") == (200, '{"healthy": true, "problems": []}')
        status.waiting_since = time.monotonic() - dashboard_module.STUCK_SECONDS - 1
        assert "has taken no frame" in get(f"{url}healthz")[1]
        status.state, status.problem = "disconnected", "It is off."
        assert get(f"{url}healthz") == (503, '{"healthy": false, "problems": ["It is off."]}')


def test_a_viewer_that_reads_nothing_holds_up_neither_detection_nor_other_viewers(dashboard):
    with serving(dashboard, "0") as url, socket.create_connection(("127.0.0.1", int(url[17:-1]))) as viewer:
        viewer.sendall(b"GET /state HTTP/1.1\r\n\r\n" * 2000)
        (newest,) = dashboard.newest.values()
        for _ in range(1000):
            dashboard.post(newest)
        frame = json.loads(get(f"{url}state")[1])["sources"][0]["frame"]
        assert frame["size"] == [160, 120]
