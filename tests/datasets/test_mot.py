import numpy as np
import pytest

from detrt.core.errors import DetrtError
from detrt.datasets.mot import TrackLabels

MOT16 = "2,5,10.5,20,30,40,1,1,0.8\n1,3,-4,6,50,60,1,1,1\n"


@pytest.fixture
def load(tmp_path):
    def load(text, name="gt.txt", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return TrackLabels.load(path, **options)

    return load


def with_classes(*rows):
    return "".join(f"1,{id_},0,0,9,9,{marked},{class_},1\n" for id_, (marked, class_) in enumerate(rows))


@pytest.mark.parametrize(
    "text",
    [
        MOT16,
        "2,5,10.5,20,30,40,1,-1,-1,-1\n1,3,-4,6,50,60,1,-1,-1,-1",
        "2,5,10.5,20,30,40,1,-4.1554,-7.3591,0\n1,3,-4,6,50,60,1,8,-5.5,0",  # MOT15, with positions on the ground
        "2,5,10.5,20,30,40\n1,3,-4,6,50,60\n",
        "2,5,10.5,20,30,40,0.9\n1,3,-4,6,50,60,-1\n",
        "2,5,10.5,20,30,40,1,2,1.0\n1,3,-4,6,50,60,1,2,1.0\n",  # CVAT, with boxes of its second label only
        "2.0,5.0,1.05e1,20.0,30.0,40.0,1.0,1.0,1.0\n1.0,3.0,-4.0,6.0,50.0,60.0,1.0,1.0,1.0\n",
        "\ufeff" + MOT16.replace("\n", "\r\n\r\n"),
        MOT16.replace(",", " , "),
        MOT16.replace(",", "  "),
        MOT16.replace(",", "\t"),
        MOT16.replace(",", ";").replace(".", ","),
        MOT16.replace("\n", ",,\n") + ",,,,\n",
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class,visibility\n# by hand\n" + MOT16,
    ],
)
def test_each_spelling_gives_the_same_labels(load, text):
    labels = load(text)
    assert (labels.frame.tolist(), labels.track_id.tolist()) == ([0, 1], [3, 5])
    assert labels.xyxy.tolist() == [[-4, 6, 46, 66], [10.5, 20, 40.5, 60]]
    assert labels.scored.all() and not labels.distractor.any()
    assert [labels.track_id[labels.rows_of(frame)].tolist() for frame in range(3)] == [[3], [5], []]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "no boxes"),
        (MOT16.encode("utf-16"), "not UTF-8"),
        (MOT16 + "\n3,5,10,top,30,40,1,1,1", "Line 4 .* has 'top' where a number"),
        (MOT16 + "3,5,10,,30,40,1,1,1", "Line 3 .* has '' where a number"),
        (MOT16 + "3,5,10,nan,30,40,1,1,1", "Line 3 .* has 'nan'"),
        ("id,frame,x,y,w,h\n5,1,10,20,30,40", "Line 1 .* has 'id'"),
        ("1;5;10,5;20;30;40\n2;5;1.686;20;30;40", "Line 2 .* has 1.686, but the file has decimal commas"),
        ("0 0.5 0.5 0.1 0.1", "Line 1 .* has 5 columns, not 6 to 10"),
        (MOT16 + "3,5,10,20,30,40", "Line 3 .* has 6 columns, but line 1 has 9"),
        (MOT16 + "3.5,5,10,20,30,40,1,1,1", "Line 3 .* not whole"),
        (MOT16 + "0,5,10,20,30,40,1,1,1", "Line 3 .* frame 0.*Add 1"),
        (MOT16 + "3,5,10,20,-30,40,1,1,1", "Line 3 .* negative width"),
        (MOT16 + "2,5,11,20,30,40,1,1,1", "Line 3 .* repeats the frame and id"),
        ("1,-1,10,20,30,40,0.9,-1,-1,-1\n" * 2, "Line 1 .* det.txt"),
        ("1,1,0.1,0.2,0.3,0.4", "in pixels"),
        ("1,1,10,20,30,40,0", "seventh column"),
        (with_classes((1, 2), (1, 3)), "classes 2, 3.*labels.txt"),
    ],
)
def test_an_error_names_the_line_and_the_cause(load, text, message):
    with pytest.raises(DetrtError, match=message):
        load(text)


@pytest.mark.parametrize(("folder", "last"), [("MOT17-02", False), ("MOT20-01", True)])
def test_motchallenges_classes_are_scored_ignored_or_distractors(load, folder, last):
    labels = load(with_classes((1, 1), (0, 1), (0, 9), (0, 2), (0, 7), (0, 8), (0, 12), (0, 6)), f"{folder}/gt/gt.txt")
    assert np.flatnonzero(labels.scored).tolist() == [0]
    assert labels.distractor.tolist() == [False] * 3 + [True] * 4 + [last]


def test_several_classes_are_chosen_by_the_names_beside_the_file(load, tmp_path, caplog):
    text = with_classes((1, 1), (1, 2), (1, 3), (0, 2))
    assert load(text).scored.tolist() == [True, False, False, False]
    assert "Only class 1 is scored" in caplog.text
    (tmp_path / "labels.txt").write_text("Car\npedestrian\nbus\n")
    assert load(text).scored.tolist() == [False, True, False, False]
    vehicles = load(text, classes=["car", "bus"])
    assert vehicles.scored.tolist() == [True, False, True, False]
    assert not vehicles.distractor.any()
    with pytest.raises(DetrtError, match=r"no tracks of dog.*Car, pedestrian, bus"):
        load(text, classes=["dog"])


def test_labels_must_fit_the_video(load, caplog):
    labels = load(MOT16)
    labels.require_size((40, 45), "a.mp4")
    labels.require_length(2, "a.mp4")
    assert not caplog.text
    with pytest.raises(DetrtError, match=r"2 of the 2 boxes .* outside the 20x20 frames of a.mp4"):
        labels.require_size((20, 20), "a.mp4")
    with pytest.raises(DetrtError, match=r"goes on to frame 2, but a.mp4 has 1 frames"):
        labels.require_length(1, "a.mp4")
    labels.require_length(10, "a.mp4")
    assert "only 2 of the 10 frames of a.mp4, from frame 1 to 2" in caplog.text
