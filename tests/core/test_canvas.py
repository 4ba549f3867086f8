import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from transformers.image_transforms import get_size_with_aspect_ratio

from detrt.core.canvas import ResizeRule, round_canvas
from detrt.core.errors import DetrtError

sizes = st.tuples(st.integers(20, 4000), st.integers(20, 4000))


@given(sizes)
def test_scaled_size_is_torchvisions(size):
    transform = GeneralizedRCNNTransform(800, 1333, [0], [1]).eval()
    scaled, _ = transform.resize(torch.empty(1, 1, 1).expand(1, *size[::-1]))
    assert ResizeRule("torchvision").scaled(size) == tuple(scaled.shape[1:])[::-1]


@given(sizes)
def test_scaled_size_is_transformers(size):
    assert ResizeRule("detr").scaled(size)[::-1] == get_size_with_aspect_ratio(size[::-1], 800, 1333)


@given(sizes, sizes, st.sampled_from(["detr", "torchvision"]))
def test_a_fitted_frame_fits_and_is_shrunk_only_if_it_must_be(size, canvas, style):
    rule = ResizeRule(style)
    width, height = rule.fitted(size, canvas)
    assert 0 < width <= canvas[0]
    assert 0 < height <= canvas[1]
    assert (width, height) == rule.scaled(size) or width == canvas[0] or height == canvas[1]
    assert rule.fitted(size, rule.canvas_for(size)) == rule.scaled(size)


def test_canvases():
    assert ResizeRule("detr").canvas_for() == (1344, 800)
    assert ResizeRule("torchvision").canvas_for((640, 480)) == (1088, 800)
    with pytest.raises(DetrtError, match="between 1 and 4096"):
        round_canvas((5000, 800))
