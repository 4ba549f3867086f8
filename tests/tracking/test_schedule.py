"""When `auto` runs the detector."""

import cv2
import numpy as np
import pytest

from tests.support.street import SIZE, Street, detections, walking

both_ways = pytest.mark.parametrize("look_ahead", [True, False])


def detected(results):
    return [frame.index for frame, _ in results if frame.detected]


def through_a_camera(street, noise=6):
    """With sensor noise, coarse JPEG, and light that fades by a third in five seconds."""

    def image(index):
        lit = street.image(index) * np.float32(1 - index / 450)
        noisy = lit + noise * np.random.default_rng(index).standard_normal(lit.shape, np.float32)
        _, jpeg = cv2.imencode(".jpg", noisy.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 35])
        return cv2.imdecode(jpeg, cv2.IMREAD_COLOR)

    return image


@both_ways
def test_a_still_scene_is_detected_every_two_seconds(follow, look_ahead):
    street = Street([walking(100, 50)])
    results = follow(street, 130, through_a_camera(street), every="auto", look_ahead=look_ahead)
    assert detected(results) == [0, 60, 120]
    assert [found.tracker_id.tolist() for _, found in results] == [[1]] * 130


@both_ways
@pytest.mark.parametrize("confidence", [0.4, 0.0])
@pytest.mark.parametrize("event", ["nothing", "a gesture", "a light"])
def test_someone_who_stands_outlasts_a_bad_detection(follow, look_ahead, confidence, event):
    street = Street([walking(100, 50)])

    def image(index):
        picture = street.image(index)
        if event == "a gesture" and index >= 58:
            picture[60:72, 105:117] = 250
        return picture // 2 if event == "a light" and index < 58 else picture

    def found(index):
        return street.detections(index, confidence=confidence if 58 <= index <= 60 else 0.98)

    results = follow(street, 75, image, found, every="auto", look_ahead=look_ahead)
    assert [found.tracker_id.tolist() for _, found in results] == [[1]] * 75


def test_it_looks_again_if_a_wake_finds_nothing(follow):
    street = Street([walking(100, 50, start=20)])
    results = follow(street, 30, found=lambda index: street.detections(index, missed=[0] * (index == 20)), every="auto")
    assert len(results[-1][1]) == 1


def test_a_false_detection_in_a_still_scene_soon_goes(follow):
    street = Street([])
    false = detections([(100, 50, 130, 110, 0.98, 0)])
    results = follow(street, 85, found=lambda index: false[: int(index == 0)], every="auto", look_ahead=False)
    assert len(results[-1][1]) == 0


def test_a_trembling_camera_does_not_wake_it(follow):
    street = Street([walking(100, 50, colour=(400, 400, 400))])

    def image(index):
        shift = np.float32([[1, 0, 0.6 * (index % 2)], [0, 1, 0]])
        return cv2.warpAffine(street.image(index), shift, SIZE, borderMode=cv2.BORDER_REPLICATE)

    assert detected(follow(street, 40, image, every="auto")) == [0]


@both_ways
@pytest.mark.parametrize("sides", [(30, 60), (8, 16)])
@pytest.mark.parametrize("parked", [[], [walking(5, 5, sides=(300, 220), colour=(200, 200, 60), class_id=2)]])
def test_it_wakes_within_two_frames(follow, look_ahead, sides, parked):
    street = Street([*parked, walking(100, 50, 1, sides=sides, start=33, colour=(30, 30, 90))])
    results = follow(street, 37, through_a_camera(street), every="auto", look_ahead=look_ahead, classes=["person"])
    assert detected(results)[1] in (33, 34, 35)
    assert len(results[35][1]) == 1


def test_a_camera_that_turns_wakes_it_and_keeps_it_busy(follow):
    results = follow(Street([], pan=lambda index: 3 * max(index - 9, 0)), 40, every="auto")
    assert detected(results)[1] in (10, 11)
    assert len(detected(results)) >= 5


def test_a_light_that_is_switched_on_wakes_it_and_is_no_cut(follow):
    street = Street([walking(100, 50)])
    results = follow(street, 30, lambda index: street.image(index) // (2 if index < 20 else 1), every="auto")
    assert detected(results)[:2] == [0, 20]
    assert [found.tracker_id.tolist() for _, found in results] == [[1]] * 30


@pytest.mark.parametrize(("look_ahead", "most"), [(True, 1 / 6), (False, 1 / 4)])
def test_motion_is_detected_often_but_within_a_share_of_the_frames(follow, look_ahead, most):
    results = follow(Street([walking(20, 50, 2)]), 120, every="auto", look_ahead=look_ahead)
    assert 120 / 15 <= len(detected(results)) <= 120 * most + 1


def test_a_slow_object_needs_the_detector_less_unless_its_flow_is_unsure(follow):
    def count(colour):
        street = Street([walking(20, 20, 0.3, sides=(100, 160), colour=colour)])
        return len(detected(follow(street, 120, every="auto")))

    assert count(colour=(60, 60, 200)) < count(colour=(400, 400, 400)) * 0.7  # white has no texture to follow


def test_the_motion_of_other_classes_needs_no_detector(follow):
    results = follow(Street([walking(20, 50, 1.5, class_id=1)]), 120, every="auto", classes=["person"])
    assert len(detected(results)) <= 4


def test_nothing_is_skipped_if_detecting_is_as_cheap_as_carrying(follow, monkeypatch):
    monkeypatch.setattr("detrt.tracking.worker.DetectorWorker.seconds", 0.0)
    assert detected(follow(Street([walking(100, 50)]), 10, every="auto")) == list(range(10))
