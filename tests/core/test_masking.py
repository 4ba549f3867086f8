import logging
import random
import string
import sys
import traceback
from pathlib import Path

import pytest

import detrt
from detrt.cli.main import main
from detrt.core.masking import masked
from detrt.video.capture.passwords import hidden
from detrt.video.sources import Source

MODEL = str(Path(__file__).parents[1] / "formats/v2/model.onnx")
PHOTO = str(Path(detrt.__file__).parent / "assets/astronaut.jpg")
URL = "rtsp://admin:Hun,ter/22@127.0.0.1:9/live"


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://admin:hunter2@cam:554/1", "rtsp://***@cam:554/1"),
        ("rtsp:/admin:hunter2@cam/1", "rtsp:/***@cam/1"),
        ("rtsp//admin:hunter2@cam/1", "rtsp//***@cam/1"),
        ("RTSP://me@home.org:12/h@un ter#?2@[::1]/1", "RTSP://***@[::1]/1"),
        ("rtsp://:hunter2@cam", "rtsp://***@cam"),
        ("https://hunter2@cam/a", "https://***@cam/a"),
        ("admin:hunter2@cam/1", "***@cam/1"),
        ("rtsp://admin:hunter2cam/1", "rtsp://***"),
        ("http://cam/video.cgi?u=me&p=hunter2", "http://cam/video.cgi?***"),
        ("rtsp://cam/user=me_password=hunter2_channel=1", "rtsp://cam/user=me_password=***"),
        ("rtspsrc user-pw='hunter 2' ! decodebin", "rtspsrc user-pw=*** ! decodebin"),
    ],
)
def test_an_address_is_masked_wherever_it_stands(address, shown):
    sentence = "{0} does not exist. Try: detrt export {0} -o a.onnx"
    assert masked(sentence.format(address)) == masked(sentence.format(shown)) == sentence.format(shown)


@pytest.mark.parametrize(
    "text",
    [
        "Write rtsp://user:password@host:554/path, with the @.",
        "Lost camera rtsp://[::1]:554/h264Preview_01_main. Ask me@home.org.",
        "rtsp://cam:554/Streaming/Channels/101: 12.0 FPS, http://cam/axis-cgi/mjpg/video.cgi, csi://0",
        "Watch at http://0.0.0.0:8080/?token=$DETRT_TOKEN",
        "Set one: export DETRT_TOKEN=$(openssl rand -hex 16)",
        f"pip install 'detrt[export] @ git+https://example.org/detrt@{'0a' * 20}'",
        "https://download.pytorch.org/models/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth",
        "photos/icon@2x.png and 12:30 café.mp4 and AbCd1234EfGh5678.jpg",
    ],
)
def test_other_text_is_left_alone(text):
    assert masked(text) == text


@pytest.mark.parametrize("name", ["site/author=bob/b.jpg", "monkey=1/a.jpg", "12:30@2x.png"])
def test_a_file_that_only_looks_like_a_secret_is_named(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).touch()
    assert masked(f"Cannot read {name}. It is empty.") == f"Cannot read {name}. It is empty."


def test_a_key_in_the_path_is_in_no_name_or_message():
    seeded = random.Random(0)
    keys = ["".join(seeded.choices(string.ascii_letters + string.digits, k=16)) for _ in range(200)]
    keys += ["123e4567-e89b-12d3-a456-426614174000", "a1b2-c3d4-e5f6-g7h8-i9j0", "s3cr3tT0ken", "token/abcd"]
    keys += ["abcd-efgh-ijkl-mnop-qrst"]
    for key in keys:
        source = Source.parse(f"rtsps://127.0.0.1:7441/{key}/live.sdp?enableSrtp")
        shown = repr(source) + masked(source.address) + hidden(f"no stream {key}", source.address)
        assert key[-4:] not in shown
        assert source.name.endswith("***/live.sdp") and key in source.address


@pytest.mark.parametrize(
    "command",
    [
        "inspect URL",
        "inspect MODEL URL",
        "inspect MODEL PHOTO URL",
        "bench URL",
        "bench MODEL --precision URL",
        "eval URL --data PHOTO",
        "eval MODEL --data PHOTO --against URL",
        "eval MODEL --data PHOTO --json URL",
        "calibrate URL --data PHOTO",
        "build URL",
        "run MODEL PHOTO --classes URL",
        "run MODEL PHOTO --conf URL",
        "run MODEL PHOTO --flip URL",
        "run MODEL PHOTO --ids URL -o a.json",
        "URL",
    ],
)
@pytest.mark.parametrize("url", [URL, "rtsp://admin:2024 hunter@127.0.0.1:9/x", "rtsp://admin:2024,22@127.0.0.1:9/x"])
def test_an_address_in_the_wrong_place_is_not_echoed(command, url, tmp_path, monkeypatch, capsys):
    words = {"URL": url, "MODEL": MODEL, "PHOTO": PHOTO}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["detrt", *(words.get(word, word) for word in command.split())])
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    monkeypatch.setattr("detrt.cli.main.stop_on_signals", lambda: None)
    for setting in "handlers", "propagate", "level":
        monkeypatch.setattr(log := logging.getLogger("detrt"), setting, getattr(log, setting))
    with pytest.raises(SystemExit) as stopped:
        main()
    shown = "".join(capsys.readouterr()) + str(stopped.value)
    assert stopped.value.code
    assert not any(part in shown.lower() for part in ("hun", "ter/22", "22@", "admin:2024"))


@pytest.mark.parametrize(
    "call",
    [
        lambda: detrt.Detector(URL),
        lambda: detrt.Detector(f"{URL}.onnx", backend="cpu"),
        lambda: detrt.Detector(MODEL, classes=[URL], backend="cpu"),
        lambda: detrt.inspect(MODEL, URL),
        lambda: detrt.evaluate(MODEL, f"{URL}.json"),
    ],
)
def test_no_exception_holds_the_password(call):
    with pytest.raises(detrt.DetrtError, match=r"\*\*\*@") as raised:
        call()
    assert "ter/22" not in "".join(traceback.format_exception(raised.value)) + repr(raised.value)
