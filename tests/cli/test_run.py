import json
import os
import shutil
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest

from detrt import Detector
from detrt.core.files import SAMPLE_PHOTO
from detrt.outputs import overlay
from tests.doubles.bindings import require
from tests.support import shapes
from tests.support.commands import COMMAND, decode, lines, write_video

EARLIER_OUTPUT = '{"source": "a.jpg", "frame": 0, "time": 0.0, "width": 9, "height": 9, "detections": []}\n'


def test_a_named_model_is_exported_once_and_then_runs_without_pytorch(detrt, tmp_path):
    first = detrt("run", "detr-resnet-50", SAMPLE_PHOTO, "-o", "out.jpg", "-o", "out.jsonl")
    assert "ONNX Runtime" in first.stderr
    assert lines(tmp_path / "out.jsonl")[0]["detections"][0]["label"] == "person"
    assert cv2.imread(str(tmp_path / "out.jpg")).shape == (512, 512, 3)
    (tmp_path / "torch.py").write_text("raise SystemExit('imported torch')")
    again = detrt("run", "detr-resnet-50", SAMPLE_PHOTO, "--classes", "person", env={"HF_HUB_OFFLINE": "1"})
    assert "Exporting" not in again.stderr
    assert "person 1.00 [" in again.stdout


def test_video_to_mp4_and_jsonl_with_odd_sides_uneven_times_and_an_awkward_name(detrt, tiny_onnx, tmp_path):
    times = [0, 1, 2, 7, 8, 20]
    write_video(tmp_path / "12:30 café %d.MP4", 6, (241, 161), times)
    assert detrt("run", tiny_onnx, "12:30 café %d.MP4", "-o", "a:b.mp4", "-o", "out.jsonl").stdout == ""
    records, frames = lines(tmp_path / "out.jsonl"), decode(tmp_path / "a:b.mp4")
    assert [list(record.values())[:5] for record in records] == [
        ["12:30 café %d.MP4", index, tick / 10, 241, 161] for index, tick in enumerate(times)
    ]
    assert list(records[0]) == ["source", "frame", "time", "width", "height", "detections"]
    assert list(records[0]["detections"][0]) == ["xyxy", "confidence", "class_id", "label"]
    assert [moment for moment, _ in frames] == pytest.approx([tick / 10 for tick in times])
    plain = shapes.scene(0, (241, 161))[0]
    drawn = overlay.draw(plain.copy(), Detector(tiny_onnx, backend="cpu")(plain))
    shown = frames[0][1][:161, :241].astype(int)
    assert np.abs(shown - drawn).mean() < min(8, np.abs(shown - plain).mean())


def test_an_image_gives_what_the_api_gives(detrt, tiny_onnx, scenes, tmp_path):
    detrt("run", tiny_onnx, scenes / "0.png", "-o", "out.png", "-o", "out.jsonl", "--conf", "0.3")
    frame = cv2.imread(str(scenes / "0.png"))
    found = Detector(tiny_onnx, conf=0.3, backend="cpu")(frame)
    assert lines(tmp_path / "out.jsonl")[0]["detections"] == found.to_records() != []
    np.testing.assert_array_equal(cv2.imread(str(tmp_path / "out.png")), overlay.draw(frame, found))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tiny.onnx absent.mp4", "absent.mp4 does not exist"),
        ("tiny.onnx junk.mp4 -o old.jsonl", "junk.mp4 is not a video"),
        ("tiny.onnx junk.png -o old.jsonl", "junk.png is damaged"),
        ("tiny.onnx 57", "Cannot open camera 57"),
        ("junk.onnx clip.mp4 -o old.jsonl", "junk.onnx is damaged"),
        ("detr50 clip.mp4", "detr50 is not a file or a model name"),
        ("person.pth clip.mp4", "detrt export person.pth"),
        ("tiny.onnx clip.mp4 -o ./clip.mp4", "also an input"),
        ("tiny.onnx clip.mp4 -o junk.json", "add --overwrite"),
        ("tiny.onnx clip.mp4 --ids junk.json", "Add -o results.json"),
        ("tiny.onnx clip.mp4 -o out.avi", "End its name in .mp4"),
        ("tiny.onnx clip.mp4 -o out.jpg", "Write .mp4 instead"),
        ("tiny.onnx clip.mp4 -o nowhere/out.mp4", "nowhere does not exist"),
        ("tiny.onnx clip.mp4 --classes disc,car -o old.jsonl", "no class 'car'"),
        ("tiny.onnx clip.mp4 --conf 50", "between 0 and 1"),
        ("tiny.onnx clip.mp4 --show", "needs a display"),
        ("tiny.onnx clip.mp4 --flip sideways", "--flip is sideways. Choose none, horizontal"),
        ("tiny.onnx clip.mp4 --web-address 0.0.0.0:0", "needs a token"),
        ("tiny.onnx clip.mp4 --backend tensorrt", "no NVIDIA GPU"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(detrt, tiny_onnx, clip, tmp_path, arguments, message):
    for file in tiny_onnx, clip:
        shutil.copy(file, tmp_path)
    for name in "junk.mp4", "junk.png", "junk.onnx", "junk.json":
        (tmp_path / name).write_text("not what it seems")
    (tmp_path / "old.jsonl").write_text(EARLIER_OUTPUT)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert message in detrt("run", *arguments.split(), fails=True).stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_truncated_video_fails_and_keeps_both_the_old_output_and_the_work_done(detrt, tiny_onnx, clip, tmp_path):
    (tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[: clip.stat().st_size * 2 // 3])
    (tmp_path / "out.jsonl").write_text(EARLIER_OUTPUT)
    assert "cut.mp4 is " in detrt("run", tiny_onnx, "cut.mp4", "-o", "out.jsonl", fails=True).stderr
    assert (tmp_path / "out.jsonl").read_text() == EARLIER_OUTPUT
    assert 2 < len(lines(tmp_path / "out.partial.jsonl")) < 8


def wait_for_lines(child, folder):
    while child.poll() is None and not any(file.stat().st_size > 2000 for file in folder.glob("out.partial.jsonl")):
        time.sleep(0.005)


def test_under_nohup_a_hang_up_changes_nothing(tiny_onnx, tmp_path):
    arguments = ["run", tiny_onnx, write_video(tmp_path / "long.mp4", 150), "--backend", "cpu", "-o", "out.jsonl"]
    with subprocess.Popen(["nohup", *COMMAND, *arguments], cwd=tmp_path) as child:
        wait_for_lines(child, tmp_path)
        child.send_signal(signal.SIGHUP)
    assert (child.returncode, len(lines(tmp_path / "out.jsonl"))) == (0, 150)


@pytest.mark.parametrize("stops", [["SIGINT"], ["SIGTERM"], ["SIGHUP", "SIGHUP", "SIGTERM"]], ids="+".join)
def test_an_interrupted_run_leaves_playable_outputs(tiny_onnx, tmp_path, stops):
    arguments = ["run", tiny_onnx, write_video(tmp_path / "long.mp4", 1500), "--backend", "cpu"]
    command = ["env", "--default-signal=INT,HUP", *COMMAND]  # the tests may run in the background, or under nohup
    with subprocess.Popen([*command, *arguments, "-o", "out.mp4", "-o", "out.jsonl"], cwd=tmp_path) as child:
        wait_for_lines(child, tmp_path)
        for stop in stops:
            child.send_signal(signal.Signals[stop])
            time.sleep(0.005)
    assert child.returncode == 130
    assert 1 < len(decode(tmp_path / "out.mp4")) < 1500
    assert lines(tmp_path / "out.jsonl")
    assert {file.name for file in tmp_path.iterdir()} == {"long.mp4", "out.mp4", "out.jsonl"}


def test_one_bad_file_in_a_folder_is_named_and_the_rest_are_done(detrt, tiny_onnx, scenes, tmp_path):
    (tmp_path / "写真").mkdir()
    for name in "1.PNG", "10.png", "2 é.png":
        shutil.copy(scenes / "0.png", tmp_path / "写真" / name)
    (tmp_path / "写真/3.jpg").write_text("no image")
    done = detrt("run", tiny_onnx, "写真", "-o", "drawn/", "-o", "-", "-o", "coco.json", fails=True)
    assert "写真/3.jpg is damaged" in done.stderr
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record["source"] for record in records] == ["写真/1.PNG", "写真/2 é.png", "写真/10.png"]
    assert {file.name for file in (tmp_path / "drawn").iterdir()} == {"1.jpg", "2 é.jpg", "10.jpg"}
    results, best = json.loads((tmp_path / "coco.json").read_text()), records[0]["detections"][0]
    assert {result["image_id"] for result in results} == {1, "2 é", 10}
    x1, y1, x2, y2 = best["xyxy"]
    box = pytest.approx([x1, y1, x2 - x1, y2 - y1])
    assert results[0] == {"image_id": 1, "category_id": best["class_id"], "bbox": box, "score": best["confidence"]}


def test_a_display_that_does_not_exist_is_an_error_and_no_abort(detrt, tiny_onnx, clip):
    done = detrt("run", tiny_onnx, clip, "--show", env={"DISPLAY": ":4321"}, fails=True)
    assert "no window can be opened on display :4321" in done.stderr


def test_the_window_opens_and_q_closes_it(tiny_onnx, scenes):
    require(shutil.which("xvfb-run") and shutil.which("xdotool"), "needs xvfb-run and xdotool")
    search = 'xdotool search --onlyvisible --name "^detrt$"'  # each time, as it fails if a window closes meanwhile
    press = f"while kill -0 $! 2>/dev/null; do {search} windowfocus && xdotool key q; sleep 0.2; done"
    command = [*COMMAND, "run", tiny_onnx, scenes / "0.png", "--show", "--backend", "cpu"]
    script = f'"$@" & {press}; wait $!'
    assert subprocess.run(["xvfb-run", "-a", "timeout", "60", "bash", "-c", script, "-", *command]).returncode == 0


def test_help_imports_nothing_heavy():
    script = "import sys, detrt.cli.main; print({'numpy', 'cv2', 'onnx', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ).strip() == "set()"
