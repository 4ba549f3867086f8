import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from detrt.detections import Detections
from detrt.runtime.overlay import class_colour, draw


def found(*boxes):
    count = len(boxes)
    return Detections(np.array(boxes, np.float32).reshape(-1, 4), np.full(count, 0.9), np.ones(count, int), ["", "cat"])


def test_a_box_is_outlined_in_its_class_colour_with_its_label_above():
    image = draw(np.zeros((300, 400, 3), np.uint8), found([100, 100, 300, 200]))
    for y, x in (150, 100), (150, 299), (100, 250), (199, 250), (98, 101):
        assert tuple(image[y, x]) == class_colour(1)
    assert not image[105:195, 105:295].any()
    assert len(np.unique(image[82:100, 100:150, 0])) > 10  # antialiased text


def test_a_label_stays_whole_at_the_corner_and_clear_of_another():
    def tag_pixels(*boxes):
        return (draw(np.zeros((300, 400, 3), np.uint8), found(*boxes)).sum(2) > 0).sum()

    alone = tag_pixels([100, 100, 100, 100])
    assert tag_pixels([400, 0, 400, 0]) == alone > 500
    assert tag_pixels([100, 100, 100, 100], [100, 100, 100, 100]) == 2 * alone


@given(st.integers(1, 60), st.integers(1, 60), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_any_box_fits_any_frame(width, height, corners):
    box = np.sort(np.reshape(corners, (2, 2)), 0).ravel() * (width, height, width, height)
    assert draw(np.zeros((height, width, 3), np.uint8), found(box)).any()
