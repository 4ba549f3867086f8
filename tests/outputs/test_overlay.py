import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detrt.core.detections import Detections
from detrt.outputs import lettering
from detrt.outputs.overlay import caption, class_colour, draw
from tests.doubles.bindings import require


def found(*boxes, label="cat"):
    count = len(boxes)
    return Detections(np.array(boxes, np.float32).reshape(-1, 4), np.full(count, 0.9), np.ones(count, int), ["", label])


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


@given(st.integers(1, 60), st.integers(1, 60), st.lists(st.floats(0, 1, allow_subnormal=False), min_size=4, max_size=4))
def test_any_box_fits_any_frame(width, height, corners):
    box = np.sort(np.reshape(corners, (2, 2)), 0).ravel() * (width, height, width, height)
    assert draw(np.zeros((height, width, 3), np.uint8), found(box)).any()


def picture(label):
    return draw(np.zeros((300, 400, 3), np.uint8), found([100, 100, 300, 200], label=label))


@pytest.mark.parametrize("pair", ["犬 猫", "кот дом", "é è", "猫قط 猫طق"])
def test_other_scripts_get_their_own_letters(pair):
    require(all(map(lettering.drawable, pair.split())), "needs fontconfig and the Noto fonts")
    first, second = map(picture, pair.split())
    assert (first != second).any()  # a font that lacks them draws the same empty boxes for both


def test_a_label_that_no_font_has_shows_its_class_id(caplog):
    np.testing.assert_array_equal(picture("\U0010fffc"), picture("class 1"))
    assert "apt install" in caplog.text


def test_text_grows_with_the_frame():
    heights = [
        caption(np.zeros((side, side, 3), np.uint8), "5 FPS")[:, 0, 0].astype(bool).sum() for side in (200, 4200)
    ]
    assert heights == [18, 100]
