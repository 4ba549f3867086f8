"""What each output makes of tracked detections."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.outputs.formats import JsonLines, Text
from detrt.outputs.names import Protected
from detrt.outputs.overlay import annotated, class_colour
from detrt.outputs.plan import plan_outputs, wants_tracks
from detrt.outputs.trails import Trails
from detrt.outputs.web.dashboard import Dashboard
from detrt.runtime.pipeline import Result
from detrt.video.sources import Frame, Source
from detrt.video.status import Status

BOXES = np.float32([[10.5, 40, 50.75, 100], [100, 50, 150, 110]])
PLAIN = Detections(BOXES, np.float32([0.9, 0.25]), np.int32([0, 0]), ["cup"])
TRACKED = replace(PLAIN, tracker_id=np.int32([7, 12]))
STATUS = Status("files", False)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a.mp4", "b.mp4":
        Path(name).touch()


def result(found, index=0, detected=True, source="a.mp4"):
    frame = Frame(np.zeros((120, 160, 3), np.uint8), source, index, index / 10)
    return Result(frame, found, PLAIN, STATUS, detected=detected)


def formatted(kind, item):
    written = []
    kind(written.append).write(item, Source.parse("a.mp4"))
    return b"".join(written).decode()


def record(target, results, sources=("a.mp4",), overwrite=False):
    (output,) = plan_outputs([target], [Source.parse(name) for name in sources], Protected([], overwrite), None, ())
    for item in results:
        output.write(item)
    output.close(True)


def test_only_a_tracked_line_says_whether_its_frame_was_detected():
    assert "detected" not in json.loads(formatted(JsonLines, result(PLAIN)))
    assert json.loads(formatted(JsonLines, result(TRACKED[:0])))["detected"] is True
    line = json.loads(formatted(JsonLines, result(TRACKED, detected=False)))
    assert (line["detected"], [each["tracker_id"] for each in line["detections"]]) == (False, [7, 12])


def test_text_shows_the_id():
    assert formatted(Text, result(PLAIN[1])) == "a.mp4 frame 0: 1 found\n  cup 0.25 [100, 50, 150, 110]\n"
    assert formatted(Text, result(TRACKED[1])) == "a.mp4 frame 0: 1 found\n  cup #12 0.25 [100, 50, 150, 110]\n"


def test_the_overlay_colours_by_id_and_shows_it_in_place_of_the_confidence():
    image = annotated(result(TRACKED))
    assert [tuple(image[80, x]) for x in (11, 101)] == [class_colour(7), class_colour(12)]
    np.testing.assert_array_equal(annotated(result(replace(TRACKED, confidence=np.ones(2)))), image)


def test_the_page_gets_the_tracks_in_the_overlays_colours():
    dashboard = Dashboard([STATUS], [])
    dashboard.post(result(TRACKED[1]))
    frame = dashboard.state([])["sources"][0]["frame"]
    assert frame["tracked"]
    assert [(each["tracker_id"], each["rgb"]) for each in frame["detections"]] == [(12, class_colour(12)[::-1])]


def test_motchallenge_results_count_frames_from_one():
    record("out.txt", [result(TRACKED[0]), result(TRACKED[:0], 1), result(TRACKED, 2)])
    assert Path("out.txt").read_text().splitlines() == [
        "1,7,10.50,40.00,40.25,60.00,0.90000,-1,-1,-1",
        "3,7,10.50,40.00,40.25,60.00,0.90000,-1,-1,-1",
        "3,12,100.00,50.00,50.00,60.00,0.25000,-1,-1,-1",
    ]
    record("out.txt", [result(TRACKED[:0])])
    assert Path("out.txt").read_text() == ""


def test_motchallenge_results_take_a_file_for_each_source():
    sources = "a.mp4", "b.mp4"
    with pytest.raises(DetrtError, match=r"Name it out-\{source\}.txt"):
        record("out.txt", [], sources)
    record("{source}.txt", [result(TRACKED[0]), result(TRACKED[1], source="b.mp4")], sources)
    assert [Path(name).read_text()[:4] for name in ("a.txt", "b.txt")] == ["1,7,", "1,12"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "1,1,260,450,102,262,1,1,1\n"),
        ("mot15.txt", "1,1,399,182,121,229,1,-1,-1,-1\n"),
        ("other.txt", "1,7,10.50,40.00,40.25,60.00,0.9000,-1,-1,-1\n"),
        ("mended.txt", "1,7,10.50,40.00,40.25,60.00,0.90000,-1,-1,-1\n2,7,10,40,40,60,1,-1,-1,-1\n"),
        ("gt.txt", "1,7,10.50,40.00,40.25,60.00,0.90000,-1,-1,-1\n"),
    ],
)
def test_labels_and_the_results_of_others_are_replaced_only_if_told(name, text):
    Path(name).write_text(text)
    with pytest.raises(DetrtError, match=f"{name} exists.*--overwrite"):
        record(name, [result(TRACKED[1])])
    assert Path(name).read_text() == text
    record(name, [result(TRACKED[1])], overwrite=True)
    assert Path(name).read_text().startswith("1,12,")


def test_only_a_txt_file_wants_tracks():
    assert wants_tracks(["a.mp4", "{source}.TXT"])
    assert not wants_tracks(["a.jsonl", "-", "pictures.txt/"])


def walking(trails, index, source="a.mp4"):
    """Track 7 moves right by two pixels a frame."""
    item = result(replace(TRACKED, xyxy=np.float32([[0, 40, 20, 100]]) + np.float32([2 * index, 0] * 2))[0], index)
    item.frame = replace(item.frame, source=source)
    trails.add_to(item)
    return item


def test_a_trail_holds_two_seconds_and_the_page_and_the_overlay_show_it():
    trails = Trails()
    *_, last = [walking(trails, index) for index in range(31) if index != 25]  # hidden for a frame
    expected = [[10 + 2 * index, 100] for index in range(10, 31) if index != 25]
    dashboard = Dashboard([STATUS], [])
    dashboard.post(last)
    assert dashboard.state([])["sources"][0]["frame"]["detections"][0]["trail"] == expected
    image = annotated(last)
    assert (image[100, 30:60] == class_colour(7)).all()
    assert not image[100, :26].any()


def test_a_trail_never_joins_two_files_or_connections():
    trails = Trails()
    assert [len(walking(trails, index, name).trails[0]) for index, name in enumerate("aab")] == [1, 2, 1]
    again = result(TRACKED[0], 3, source="b")
    again.frame = replace(again.frame, connection=1)
    trails.add_to(again)
    assert len(again.trails[0]) == 1


def test_trails_take_no_more_memory_as_tracks_come_and_go():
    trails = Trails()
    sizes = []
    for index in range(1000, 1400):
        trails.add_to(result(replace(TRACKED, tracker_id=np.int32([7, index])), index))
        sizes.append(len(pickle.dumps(trails)))
    assert max(sizes[300:]) <= max(sizes[:100])
