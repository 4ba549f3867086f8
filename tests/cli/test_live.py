"""The real command on real streams, watched from a browser."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver

from detrt.core.detections import Detections
from detrt.outputs.overlay import class_colour
from detrt.outputs.web.dashboard import Dashboard
from detrt.outputs.web.server import serving
from tests.doubles.bindings import require
from tests.support import shapes
from tests.support.cameras import PASSWORD, Camera, capture_processes, has_gstreamer, until
from tests.support.commands import COMMAND, decode, lines, write_video
from tests.support.results import TOKEN, get, result

SCENE = shapes.scene(2000, (240, 160))[0]


@pytest.fixture
def running(tiny_onnx, tmp_path):
    @contextmanager
    def start(*arguments, env=(), **options):
        command = [*COMMAND, "-v", "run", tiny_onnx, *arguments, "--backend", "cpu", "--no-hardware"]
        with (tmp_path / "log").open("w") as log, (tmp_path / "stdout").open("w") as stdout:
            options = {"stdout": stdout, "stderr": log, "env": os.environ | dict(env)} | options
            with subprocess.Popen(command, cwd=tmp_path, **options) as child:
                try:
                    yield child
                finally:
                    child.kill()

    return start


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(chromium and driver, "needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def size(path):
    return path.stat().st_size if path.exists() else 0


def test_two_cameras_on_the_page_with_one_lost_and_no_password_anywhere(running, browser, tmp_path):
    require(has_gstreamer(), "needs GStreamer's RTSP server")
    with Camera("rtsp", SCENE, 10, PASSWORD) as door, Camera("mjpeg", SCENE, 10, PASSWORD) as yard:
        (tmp_path / "cameras.toml").write_text(f"['<b>\"玄関\"']\nsource = '{door.url}'", "utf-8")
        arguments = "cameras.toml", yard.url, "-o", "{source}.mp4", "-o", "-", "--web-address", "0", "--timeout", "600"
        with running(*arguments, env={"DETRT_TOKEN": TOKEN}) as child:
            url = until(lambda: re.search(r"Watch at (\S+/)", (tmp_path / "log").read_text()))[1]
            browser.get(f"{url}?token={TOKEN}")
            until(lambda: texts(browser, ".state") == ["connected"] * 2 and all(texts(browser, ".counts")))
            assert texts(browser, "h2") == ['<b>"玄関"', yard.name]
            assert re.fullmatch(r"[\d.]+ FPS · \d+ ms latency · \d+ dropped", texts(browser, ".figures")[0])
            assert re.fullmatch(r"(disc|square|triangle) \d", texts(browser, "li")[0])
            painted = "return document.querySelector('canvas').toDataURL().length"
            assert browser.execute_script(painted) > 20_000
            browser.execute_script("conf.value = 1; conf.dispatchEvent(new Event('input'))")
            assert not texts(browser, "li")
            assert get(f"{url}healthz?token={TOKEN}")[0] == 200

            yard.kill()
            until(lambda: texts(browser, ".state") == ["connected", "disconnected"])
            assert yard.name in texts(browser, ".problem")[1]
            (health, report), metrics = get(f"{url}healthz?token={TOKEN}"), get(f"{url}metrics?token={TOKEN}")[1]
            samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
            up = {sample.labels["source"]: sample.value for sample in samples if sample.name == "detrt_source_up"}
            assert (health, up) == (503, {'<b>"玄関"': 1, yard.name: 0})

            door.stall()
            child.terminate()
            assert child.wait(60) == 130  # long before the read's deadline
    assert {record["source"] for record in lines(tmp_path / "stdout")} == set(up)
    assert [bool(decode(file)) for file in tmp_path.glob("*.mp4")] == [True, True]
    shown = [report, metrics, browser.page_source, *((tmp_path / name).read_text() for name in ("log", "stdout"))]
    assert not re.search(f"s3c|{re.escape(TOKEN)}", "".join([*shown, *map(str, tmp_path.iterdir())]))


def test_the_page_draws_a_track_and_its_trail_in_its_colour_and_has_no_slider(browser, monkeypatch):
    monkeypatch.delenv("DETRT_TOKEN", raising=False)
    tracked = result(0)
    tracked.found = Detections(np.float32([[90, 30, 130, 90]]), np.float32([0.3]), np.int32([0]), ["cup"])
    tracked.found = replace(tracked.found, tracker_id=np.int32([7]))
    tracked.trails = [np.int32([[20, 90], [110, 90]])]
    tracked.status.connect()
    dashboard = Dashboard([tracked.status], [])
    dashboard.post(tracked)
    with serving(dashboard, "0") as url:
        browser.get(url)
        until(lambda: texts(browser, "li") == ["cup 1"])
        script = """const canvas = document.querySelector('canvas'), scale = canvas.width / 160;
            return [...canvas.getContext('2d').getImageData(arguments[0] * scale, arguments[1] * scale, 1, 1).data]"""
        for point in (50, 90), (130, 60):
            assert tuple(browser.execute_script(script, *point)[:3]) == class_colour(7)[::-1]
        assert not browser.execute_script("return conf.checkVisibility()")


def test_after_sigkill_the_recording_plays_in_a_browser_and_no_process_is_left(running, browser, tmp_path):
    recording = tmp_path / "a.mp4"
    with Camera("mjpeg", SCENE, 10) as camera, running(camera.url, "-o", "a.mp4", "-o", "a.jsonl") as child:
        until(lambda: size(recording) and recording.read_bytes().count(b"moof") > 1)
        (capture,) = [Path(f"/proc/{pid}") for pid in capture_processes(child.pid)]
        assert camera.url not in (capture / "cmdline").read_text()
        camera.stall()
        child.send_signal(signal.SIGKILL)
        until(lambda: subprocess.run(["grep", "-qs", "capture.worker", capture / "cmdline"]).returncode)
    frames, records = decode(recording), lines(tmp_path / "a.jsonl")
    expected = [record["time"] - records[0]["time"] for record in records]
    assert all(min(abs(moment - other) for other in expected) < 1e-3 for moment, _ in frames[:-1])
    browser.get(recording.as_uri())
    browser.execute_script("v = document.querySelector('video'); v.muted = true; v.playbackRate = 4; v.play()")
    until(lambda: browser.execute_script("return v.ended || v.error"))
    error, width, reached = browser.execute_script("return [v.error, v.videoWidth, v.currentTime]")
    assert (error, width) == (None, 240)
    assert reached >= frames[-1][0] - 0.01 > 0.5


def test_a_disk_that_fills_ends_a_files_run_with_a_playable_part(running, tmp_path):
    write_video(tmp_path / "in.mp4", 200)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    with running("in.mp4", "-o", "out.mp4", preexec_fn=limit) as child:
        assert child.wait(120) == 1
    assert "Cannot write out.mp4: File too large" in (tmp_path / "log").read_text()
    assert not (tmp_path / "out.mp4").exists()
    assert 0 < len(decode(tmp_path / "out.partial.mp4")) < 200


def test_a_live_run_outlasts_one_output_and_ends_with_its_last(running, tmp_path):
    with Camera("mjpeg", SCENE, 10) as camera:
        with running(camera.url, "-o", "-", "-o", "a.jsonl", stdout=subprocess.PIPE) as child:
            assert json.loads(child.stdout.readline())["utc"].endswith("Z")
            child.stdout.close()
            until(lambda: "Cannot write stdout" in (tmp_path / "log").read_text())
            so_far = size(tmp_path / "a.jsonl")
            until(lambda: size(tmp_path / "a.jsonl") > so_far + 2000)
        with running(camera.url, "-o", "-", stdout=subprocess.PIPE) as child:
            child.stdout.close()
            assert child.wait(60) == 1
