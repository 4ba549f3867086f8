import itertools
from pathlib import Path

import cv2
import numpy as np
import pytest

from detrt import DetrtError
from detrt.core.canvas import ResizeRule
from detrt.distillation import footage
from detrt.distillation.design import canvas_for, crop_for, design_for
from detrt.distillation.footage import Footage, Shot
from detrt.distillation.judging import Examination
from detrt.distillation.lesson import Lesson, fused
from detrt.distillation.roles import Roles, assign_roles
from detrt.distillation.teacher import Looks
from tests.support.cameras import PASSWORD, Camera
from tests.support.street import LABELS, detections, texture


def shots(count, source=0):
    return [Shot(Path(f"{source}/{number}"), (320, 240)) for number in range(count)]


def test_a_busy_minute_is_not_drowned_by_an_empty_hour(tmp_path):
    """The yard is noisy, has a lamp that flickers all the time, and slowly grows dark."""
    random = np.random.default_rng(0)
    yard = texture(0, (96, 96))

    def images():
        for index in range(1830):
            image = (yard * (1 - index / 5000) + random.normal(0, 1.5, yard.shape)).clip(0, 255).astype(np.uint8)
            image[:8, :16] = random.integers(256)
            image[-8:, -8:] = 0
            if 1200 <= index < 1230:
                cv2.rectangle(image, (3 * (index - 1200), 40, 6, 12), (0, 0, 255), -1)
            yield image

    paths = (tmp_path / f"{number}.jpg" for number in itertools.count())
    drawn = footage._varied(images(), 20, paths, footage.FrameFilter())
    busy = [shot for shot in drawn if np.ptp(cv2.imread(str(shot.path))[44], 1).max() > 150]
    assert 20 <= len(drawn) <= 40
    assert 10 <= len(busy) < len(drawn)  # evenly in time, it would be one or none
    assert sorted(tmp_path.iterdir()) == sorted(shot.path for shot in drawn)


def test_a_camera_is_watched_for_its_duration_and_named_without_its_password(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "MIN_FRAMES", 2)
    pictures = np.stack([texture(seed, (96, 64)) for seed in range(4)])
    with Camera("mjpeg", pictures, password=PASSWORD) as camera:
        watched = Footage([camera.url], 64, 1.0)
        (drawn,) = watched.draw(tmp_path)
    assert (watched.names, watched.watching_seconds) == ((camera.name,), 1.0)
    assert 2 <= len(drawn) <= 4  # the pictures go round and round


def test_footage_in_which_nothing_happens_is_refused(tmp_path):
    for number in range(40):
        cv2.imwrite(str(tmp_path / f"{number}.png"), texture(0, (96, 64)))
    with pytest.raises(DetrtError, match=r"1 usable frame\(s\) \(left out: 39 duplicate\)"):
        Footage([tmp_path], 64, None).draw(tmp_path)


@pytest.mark.parametrize("lengths", [[32], [500], [320, 320], [5] * 20, [7, 100, 3, 64]])
def test_held_out_frames_have_a_gap_around_them_even_across_sources(lengths):
    sources = [shots(length, source) for source, length in enumerate(lengths)]
    roles = assign_roles(sources)
    place = {shot: index for index, shot in enumerate(itertools.chain(*sources))}
    gap = min(abs(place[a] - place[b]) for a in roles.held_out for b in roles.training + roles.validation)
    assert gap > max(min(lengths) // 32, 1)
    assert len(roles.training) > len(place) / 2 and roles.validation


def test_any_beginning_of_the_labelling_serves_every_job_evenly():
    roles = assign_roles([shots(1000)])
    order = roles.by_urgency()
    assert sorted(order, key=str) == sorted(itertools.chain(*roles), key=str)
    first = set(order[:40])
    assert [len(first & set(job)) for job in roles] == [33, 2, 5]
    places = sorted(roles.training.index(shot) for shot in first & set(roles.training))
    assert np.diff(places).max() < 2 * len(roles.training) / len(places)


def test_two_looks_are_averaged_and_a_flicker_is_halved():
    first = detections([(0, 0, 20, 40, 0.9, 0), (100, 0, 120, 40, 0.8, 0)])
    second = detections([(2, 0, 22, 40, 0.7, 0), (100, 0, 120, 40, 0.6, 1)])
    both = fused(first, second)
    assert (both.xyxy[0].tolist(), both.class_id.tolist()) == ([1, 0, 21, 40], [0, 0, 1])
    np.testing.assert_allclose(both.confidence, [0.8, 0.4, 0.3])


def lesson_of(rows_of, conf=None):
    roles = Roles(shots(20), shots(2, 1), shots(30, 2))
    found = {shot: detections(rows_of(int(shot.path.name))) for shot in itertools.chain(*roles)}
    return Lesson.of(roles, Looks(found, {shot: found[shot] for shot in roles.held_out}), LABELS, conf)


def test_doubts_are_neither_objects_nor_background_and_a_rare_class_is_left_out():
    sure = [(0, 0, 20, 40, 0.99, 0), (50, 0, 70, 40, 0.99, 0), (0, 0, 20, 41, 0.98, 0)]
    others = [(100, 0, 120, 40, 0.6, 0), (200, 0, 220, 40, 0.1, 0), (1, 0, 22, 40, 0.6, 0)]
    lesson = lesson_of(lambda frame: sure + others + [(0, 99, 50, 150, 0.99, 2)] * (frame < 3))
    found = lesson.found(lesson.roles.training[0])
    assert (lesson.classes, lesson.examples) == ({0: "person"}, {"person": 40, "bus": 3})
    assert lesson.objects(found).xyxy[:, 0].tolist() == [0, 50]
    usual, doubtful = lesson.certainty(found[[2, 3]])
    assert (usual, doubtful < 0.1) == (pytest.approx(0.9), True)
    assert lesson.unsure(found)[:, 0].tolist() == [100]
    assert lesson_of(lambda frame: sure + others, conf=0.5).examples == {"person": 60}
    with pytest.raises(DetrtError, match=r"finds only bus \(3 boxes\)\. A class needs 20"):
        lesson_of(lambda frame: [(0, 99, 50, 150, 0.99, 2)] * (frame < 3))


def test_the_verdict_forgives_small_shifts_but_not_misses_or_a_missing_class():
    def rows(frame, shift=0):
        return [(60 * at + frame + shift, 0, 60 * at + frame + 40 + shift, 80, 0.9, at // 3) for at in range(4)]

    examination = Examination.of(lesson_of(rows))

    def judged(rows_of):
        return examination.judge([detections(rows_of(frame)) for frame in range(30)], 1.0)

    assert judged(lambda frame: rows(frame, shift=1)).verdict == "passed"
    assert judged(lambda frame: rows(frame, shift=10)).verdict == "failed"  # an overlap of 0.6
    assert judged(lambda frame: rows(frame)[1:]).verdict == "failed"
    assert judged(lambda frame: rows(frame)[:3]).verdict == "failed"
    assert judged(lambda frame: []).verdict == "failed"
    assert "as estimated from agreement" in str(judged(rows))


def test_too_few_held_out_objects_are_refused():
    with pytest.raises(DetrtError, match="The teacher has 30 detections"):
        Examination.of(lesson_of(lambda frame: [(0, 0, 20, 40, 0.9, 0)]))


@pytest.mark.parametrize(
    ("heights", "short_side", "strides"),
    [((20, 40), 736, (4, 8, 16)), ((150, 220), 416, (8, 16)), ((250, 1000), 192, (8, 16, 32))],
)
def test_the_design_follows_the_objects(heights, short_side, strides):
    tall = np.linspace(*heights, 50, dtype=np.float32)
    boxes = [np.column_stack([0 * tall, 0 * tall, tall / 2.5, tall])]
    frames = [(1920, 1080)]
    design = design_for(frames, boxes, ResizeRule("detr"), None)
    assert (design.rule.short_side, design.strides, design.aspect_ratios[1]) == (short_side, strides, 2.5)
    sizes = tall / 2.5**0.5 * short_side / 1080
    assert np.min(design.anchor_sizes) <= 1.1 * sizes.min() and sizes.max() <= np.max(design.anchor_sizes)
    assert len(design.anchor_sizes) == len(strides) + 1
    assert crop_for(design.rule, frames, boxes) >= np.median(tall) * short_side / 1080
    assert canvas_for(design.rule, frames)[1] == short_side
