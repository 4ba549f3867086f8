"""Ids, classes and carried boxes, on generated video with a detector that is right unless told otherwise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detrt.core.matching import pairwise_iou
from detrt.tracking.picture import Picture
from detrt.tracking.tracker import Tracker
from detrt.video.sources import Frame
from tests.support.street import Street, Thing, detections, texture, walking

BLUE = 200, 60, 60
both_ways = pytest.mark.parametrize("look_ahead", [True, False])


def ids(results):
    return [sorted(found.tracker_id.tolist()) for _, found in results]


def ids_of(thing, street, results):
    """The ids of the boxes that lie on one thing."""
    on_it = set()
    for frame, found in results:
        iou = pairwise_iou(street.boxes(frame.index)[thing][None], found.xyxy)[0]
        on_it.update(found.tracker_id[iou > 0.8].tolist())
    return on_it


def worst_iou(street, results):
    truth = [np.array(list(street.boxes(frame.index).values())) for frame, _ in results]
    return min(
        pairwise_iou(a, found.xyxy).max(1, initial=0).min() for a, (_, found) in zip(truth, results, strict=True)
    )


def test_without_tracking_nothing_changes(follow):
    street = Street([walking(20, 50, 2)])
    for frame, found in follow(street, 3):
        assert frame.detected
        assert found.tracker_id is None
        assert found.to_records() == street.detections(frame.index).to_records()


@both_ways
@pytest.mark.parametrize("every", [1, 4, "auto"])
def test_two_who_cross_keep_their_ids(follow, every, look_ahead):
    street = Street([walking(60, 80, 3), walking(230, 90, -3, colour=BLUE)])

    def found(index):
        return street.detections(index, missed=[0] if 22 <= index <= 35 else [])

    results = follow(street, 58, found=found, every=every, look_ahead=look_ahead)
    assert [frame.index for frame, _ in results] == list(range(58))
    assert (ids_of(0, street, results[:20] + results[42:]), ids_of(1, street, results[:20] + results[42:])) == (
        {1},
        {2},
    )
    if look_ahead:  # the hidden one is there throughout
        assert ids(results) == [[1, 2]] * 58
        assert worst_iou(street, results) > 0.7


@both_ways
def test_boxes_are_carried_with_their_scale_through_a_shaking_camera(follow, look_ahead):
    things = [walking(60, 60, 1.5, 0.5, growth=1.012), walking(220, 120, colour=BLUE)]
    street = Street(things, pan=lambda index: round(14 * np.sin(index / 2.5)))
    results = follow(street, 41, every=20, look_ahead=look_ahead)
    assert [frame.index for frame, _ in results if frame.detected] == [0, 20, 40]
    assert ids(results) == [[1, 2]] * 41
    assert worst_iou(street, results) > 0.82  # with its size held, the growing one would reach 0.64


def test_an_object_with_no_texture_is_carried_by_its_velocity(follow):
    street = Street([walking(20, 20, 2, sides=(120, 160), colour=(400, 400, 400))])
    results = follow(street, 60, every=6, look_ahead=False)
    assert ids(results) == [[1]] * 60
    assert worst_iou(street, results[18:]) > 0.9


def test_a_weak_detection_keeps_a_track_but_starts_none(follow):
    street = Street([walking(20, 50, 2)])

    def found(index):
        return detections([(*street.boxes(index)[0], 0.3 if 10 <= index < 18 else 0.98, 0), (200, 20, 230, 80, 0.4, 0)])

    assert ids(follow(street, 25, found=found, track=True, look_ahead=False)) == [[1]] * 25


@pytest.mark.parametrize("classes", [None, ["car"], ["bus"]])
def test_a_class_is_voted_before_classes_are_chosen(follow, classes):
    street = Street([walking(20, 50, 2)])

    def found(index):
        return detections([(*street.boxes(index)[0], 0.95, 2 if index in (0, 7, 8) else 1)])

    results = follow(street, 15, found=found, classes=classes, track=True)
    assert [found.labels for _, found in results] == [[] if classes == ["bus"] else ["car"]] * 15


@both_ways
@pytest.mark.parametrize(
    ("offset", "confidence", "class_id"),
    [((1, 2, 1, 2), 0.97, 0), ((6, 0, 6, 0), 0.96, 0), ((0, 0, 0, -35), 0.8, 0), ((0, 6, 0, 6), 0.9, 1)],
    ids=["alike", "beside", "upper half", "another class"],
)
def test_a_duplicate_box_is_no_second_object(follow, look_ahead, offset, confidence, class_id):
    street = Street([walking(20, 50, 2)])

    def found(index):
        box = street.boxes(index)[0]
        return detections([(*box, 0.98, 0), (*(box + offset), confidence, class_id)])

    assert ids(follow(street, 12, found=found, track=True, look_ahead=look_ahead)) == [[1]] * 12


def test_a_doubtful_object_is_shown_once_it_lasts_and_a_flicker_never(follow):
    street = Street([walking(20, 50, 2, start=3)])

    def found(index):
        lasting = [(*box, 0.7, 0) for box in street.boxes(index).values()]
        return detections(lasting + [(200, 20, 230, 80, 0.7, 0)] * (index == 5))

    assert ids(follow(street, 12, found=found, track=True)) == [[]] * 3 + [[1]] * 9
    assert ids(follow(street, 12, found=found, track=True, look_ahead=False)) == [[]] * 9 + [[1]] * 3


@both_ways
def test_an_object_that_has_gone_leaves_no_box(follow, look_ahead):
    street = Street([Thing(lambda index: (100, 50, 30, 60) if index < 10 else None)])
    assert ids(follow(street, 20, track=True, look_ahead=look_ahead))[14:] == [[]] * 6


@both_ways
@pytest.mark.parametrize("every", [1, 4, "auto"])
@pytest.mark.parametrize("other", [{"seed": 7}, {"size": (352, 240)}], ids=["another scene", "another size"])
def test_a_cut_never_joins_two_objects(follow, every, look_ahead, other):
    things = [walking(100, 50)]
    shots = [Street(things)] * 10 + [Street(things, **other)] * 10
    results = follow(shots[0], 20, lambda index: shots[index].image(index), every=every, look_ahead=look_ahead)
    assert ids(results)[:10] == [[1]] * 10
    assert all(each in ([], [2]) for each in ids(results)[10:12])
    assert ids(results)[10 if every != 4 else 12 :] == [[2]] * (10 if every != 4 else 8)


def test_a_cut_between_dim_scenes_joins_no_objects(follow):
    shots = [Street([walking(100, 50)])] * 5 + [Street([walking(100, 50)], seed=7)] * 5
    assert ids(follow(shots[0], 10, lambda index: shots[index].image(index) // 4, track=True)) == [[1]] * 5 + [[2]] * 5


@pytest.mark.parametrize(("colour", "later_id"), [(BLUE, 2), (Thing.colour, 1)], ids=["changed", "unchanged"])
def test_a_long_pause_is_a_cut_if_anything_changed(follow, colour, later_id):
    shots = [Street([walking(100, 50)])] * 3 + [Street([walking(100, 50, colour=colour)])] * 3
    results = follow(shots[0], 6, lambda i: shots[i].image(i), time=lambda i: i / 30 + 600 * (i > 2), track=True)
    assert ids(results) == [[1]] * 3 + [[later_id]] * 3


@both_ways
@pytest.mark.parametrize("level", [0, 255])
def test_tracks_outlast_a_flash(follow, look_ahead, level):
    street = Street([walking(20, 50, 2)])

    def image(index):
        return np.full_like(street.image(index), level) if index in (7, 8) else street.image(index)

    results = ids(follow(street, 14, image, every=5, look_ahead=look_ahead))
    assert results[:7] + results[9:] == [[1]] * 12


@pytest.mark.parametrize(("every", "step"), [(1, 32), ("auto", 15)])
def test_an_object_too_fast_for_flow_keeps_its_id(follow, every, step):
    count = 280 // step
    street = Street([walking(0, 50, step)])
    results = follow(street, count, found=lambda index: street.detections(index, confidence=0.85), every=every)
    assert ids(results) == [[1]] * count


def test_a_doubtful_object_is_shown_though_the_detector_sometimes_misses_it(follow):
    street = Street([walking(20, 50, 2, start=1)])

    def found(index):
        return street.detections(index, missed=[0] * (index % 5 == 0), confidence=0.85)

    assert ids(follow(street, 20, found=found, track=True)) == [[]] + [[1]] * 19


def test_someone_who_stands_is_kept_for_as_long_as_they_had_been_seen(follow):
    street = Street([walking(100, 50)])

    def found(index):
        return street.detections(index, missed=[0] * (index > 30))

    results = ids(follow(street, 70, found=found, track=True, look_ahead=False))
    assert (results[:58], results[66:]) == ([[1]] * 58, [[]] * 4)


def test_a_confident_object_in_front_of_another_is_no_duplicate(follow):
    street = Street([walking(100, 50, sides=(60, 140)), walking(115, 130, colour=BLUE)])
    assert ids(follow(street, 3, found=lambda index: street.detections(index, confidence=0.93), track=True))[2] == [
        1,
        2,
    ]


def test_a_new_file_never_joins_two_objects(follow):
    results = follow(Street([walking(100, 50)]), 7, copies=2, every=5)
    assert ids(results) == [[1]] * 7 + [[2]] * 7
    assert [frame.index for frame, _ in results if frame.detected] == [0, 5, 0, 5]


def test_a_box_that_the_edge_cuts_off_grows_as_its_object_comes_in(follow):
    street = Street([walking(-40, 50, 3, sides=(80, 60))])

    def found(index):
        return detections([(*street.boxes(index)[0].clip(0), 0.98, 0)])

    _, carried = follow(street, 11, found=found, every=20, look_ahead=False)[-1]
    np.testing.assert_allclose(carried.xyxy, [[0, 50, 70, 110]], atol=2)


def test_a_new_object_is_carried_back_from_its_first_detection(follow):
    street = Street([walking(20, 50, 3, start=2)])
    results = follow(street, 13, every=12)
    assert ids(results)[:2] == [[], []]
    assert worst_iou(street, results[7:]) > 0.9


BOXES = st.tuples(
    *[st.floats(-50, 150, width=32, allow_subnormal=False)] * 4,
    st.floats(0, 1, width=32, allow_subnormal=False),
    st.integers(0, 2),
)
STEPS = st.tuples(st.sampled_from([0, 0.03, 5, -1]), st.none() | st.lists(BOXES, max_size=6))


@pytest.mark.filterwarnings("error")
@given(st.sampled_from([(1, 1), (3, 100), (100, 100)]), st.lists(STEPS, max_size=8), st.sampled_from([0, 0.5, 1]))
def test_any_boxes_sizes_and_times_give_sound_tracks(size, steps, conf):
    tracker = Tracker(3, iter(range(1, 1000)))
    time = 0.0
    for index, (seconds, rows) in enumerate(steps):
        time += seconds
        tracker.carry(Picture(Frame(texture(index // 2, size), "a", index, time)))
        if rows is not None:
            tracker.update(detections(rows), conf)
        tracks = tracker.tracks
        assert np.isfinite(tracks.box).all()
        assert (tracks.box[:, 2:] > 0).all()
        assert ((tracks.confidence >= 0) & (tracks.confidence <= 1)).all()
        given_ids = tracks.tracker_id[tracks.tracker_id > 0]
        assert len(set(given_ids)) == len(given_ids)
