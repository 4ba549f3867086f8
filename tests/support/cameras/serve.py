"""A camera on loopback: serve.py rtsp|mjpeg PORT IMAGE FPS LOGIN. It prints its port once it listens.

IMAGE is a .npy file. One picture is shown with the time of exposure as stripes along the top; a stack of them is
played in a loop. The RTSP one is GStreamer's server, and so
runs on the system's Python. The MJPEG one hangs up after N frames of /video?frames=N.
"""

import base64
import itertools
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np

BITS, ROWS = 20, 8


def exposed(picture):
    image, step = picture.copy(), picture.shape[1] // BITS
    bits = (round(1000 * time.monotonic()) >> np.arange(BITS)) & 1
    image[:ROWS, : BITS * step] = np.repeat(255 * bits, step)[:, None]
    return image


def seconds_since_exposure(image):
    step = image.shape[1] // BITS
    bits = image[ROWS // 2, step // 2 :: step, 1][:BITS] > 127
    return (round(1000 * time.monotonic()) - int((bits << np.arange(BITS)).sum())) % (1 << BITS) / 1000


def exposures(picture, fps):
    due = time.monotonic()
    for index in itertools.count():
        yield picture[index % len(picture)] if picture.ndim == 4 else exposed(picture)
        due = max(due + 1 / fps, time.monotonic())
        time.sleep(max(due - time.monotonic(), 0))


def serve_mjpeg(port, picture, fps, login):
    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self):
            allowed = not login or self.headers["Authorization"] == f"Basic {base64.b64encode(login.encode()).decode()}"
            status = 401 if not allowed else 200 if self.path.startswith("/video") else 404
            self.send_response(status)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            count = int(self.path.partition("frames=")[2] or sys.maxsize) if status == 200 else 0
            with suppress(ConnectionError):
                for image in itertools.islice(exposures(picture, fps), count):
                    jpeg = cv2.imencode(".jpg", image)[1].tobytes()
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(head.encode() + jpeg + b"\r\n")

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


def serve_rtsp(port, picture, fps, login):
    import gi

    gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
    from gi.repository import GLib, Gst, GstRtspServer

    def configure(_, media):
        def push(source, _):
            source.emit(
                "push-buffer", Gst.Buffer.new_wrapped(cv2.cvtColor(next(images), cv2.COLOR_BGR2YUV_I420).tobytes())
            )

        images = exposures(picture, fps)
        media.get_element().get_by_name("sensor").connect("need-data", push)

    Gst.init(None)
    server, factory = GstRtspServer.RTSPServer(address="127.0.0.1", service=str(port)), GstRtspServer.RTSPMediaFactory()
    caps = f"video/x-raw,format=I420,width={picture.shape[-2]},height={picture.shape[-3]},framerate={fps}/1"
    factory.set_launch(
        f"( appsrc name=sensor is-live=true do-timestamp=true format=time caps={caps} "
        "! x264enc tune=zerolatency speed-preset=ultrafast pass=quant key-int-max=15 "
        "! video/x-h264,stream-format=byte-stream,profile=main ! rtph264pay name=pay0 )"
    )
    factory.connect("media-configure", configure)
    if login:
        token, permissions = GstRtspServer.RTSPToken(), GstRtspServer.RTSPPermissions()
        token.set_string("media.factory.role", "viewer")
        for right in "access", "construct":
            permissions.add_permission_for_role("viewer", f"media.factory.{right}", True)
        factory.set_permissions(permissions)
        server.set_auth(GstRtspServer.RTSPAuth())
        server.get_auth().add_basic(GstRtspServer.RTSPAuth.make_basic(*login.split(":", 1)), token)
    server.get_mount_points().add_factory("/video", factory)
    server.attach(None)
    print(server.get_bound_port(), flush=True)
    GLib.MainLoop().run()


if __name__ == "__main__":
    kind, port, image, fps, login = sys.argv[1:]
    {"mjpeg": serve_mjpeg, "rtsp": serve_rtsp}[kind](int(port), np.load(image), int(fps), login)
