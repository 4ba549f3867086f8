import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for header in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": "2"}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")


def test_a_mirror_may_be_given_a_timeout_of_decades(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "HF_HUB_OFFLINE": "0",
        }
        script = "from detrt.export.hub import fetch; print(fetch('a/b', 'config.json').read_text())"
        printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings, text=True)
        server.shutdown()
    assert printed == "{}\n"
