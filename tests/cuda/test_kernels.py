"""The kernels against torchvision and PyTorch. test_safety.py runs these again under sanitizers."""

import numpy as np
import pytest
import torch

from detrt.core.operators import MAX_TOP_K, BatchedNMS, MultiLevelRoIAlign
from detrt.cuda import on_arrays
from detrt.cuda.launchers import Pyramid, kernels_for
from tests.support import oracles

WILD = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e10, -0.0, 0, 1, 17.5, 60], np.float32)


@pytest.mark.parametrize("case", oracles.NMS_CASES)
def test_nms_is_torchvisions(driver, case):
    op, shape = oracles.NMS_CASES[case]
    boxes, scores = oracles.clustered_boxes(np.random.default_rng(0), shape)
    for found, expected in zip(on_arrays.nms(driver, op, boxes, scores), oracles.nms(op, boxes, scores), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("shape", [(1, 1, MAX_TOP_K), (8, 90, 6)], ids=["most candidates", "91 classes, batch 8"])
def test_nms_drops_no_candidate_at_its_limits(driver, shape):
    op = BatchedNMS(0.3, 0.0, 400)
    boxes, scores = oracles.clustered_boxes(np.random.default_rng(1), shape)
    np.testing.assert_equal(on_arrays.nms(driver, op, boxes, scores), oracles.nms(op, boxes, scores))


@pytest.mark.parametrize("junk", [0xFF, 0x7F])  # as counts: -1, and two billion
def test_nms_survives_the_builders_made_up_data(driver, junk):
    rng, op = np.random.default_rng(2), BatchedNMS(0.5, 0.05, 50)
    boxes, scores = rng.choice(WILD, (2, 3, 90, 4)), rng.choice(WILD, (2, 3, 90))
    _, best, groups, counts = on_arrays.nms(driver, op, boxes, scores, junk)
    assert ((counts > 0) & (counts <= 50)).all()
    assert ((groups >= 0) & (groups < 3)).all()
    assert (best[:, :-1] >= best[:, 1:]).all()  # so no NaN either


@pytest.mark.parametrize(
    ("dtype", "layout", "channels"),
    [
        (np.float32, "HWC", 16),
        (np.float32, "HWC", 6),
        (np.float32, "LINEAR", 8),
        (np.float16, "HWC8", 16),
        (np.float16, "HWC8", 12),
        (np.float16, "LINEAR", 8),
    ],
)
@pytest.mark.parametrize("kind", oracles.POOLERS)
def test_roi_align_is_torchvisions(driver, dtype, layout, channels, kind):
    op, boxes, features, expected = oracles.roi_align_case(kind, channels, dtype)
    found = on_arrays.roi_align(driver, op, boxes, features, layout)
    np.testing.assert_allclose(found, expected, atol=2e-3 if dtype == np.float16 else 5e-5)


def test_roi_align_takes_boxes_by_level_and_position(driver):
    op = MultiLevelRoIAlign(1, 1, 1, 0, (1.0, 0.5), (0.0, 100.0))
    corners = [(40, 40, 20), (30, 20, 4), (50, 0, 4), (0, 0, 20), (2, 21, 4), (2, 21, 4)]  # x, y and side
    boxes = np.array([[[x, y, x + side, y + side] for x, y, side in corners]] * 2, np.float32)
    features = [np.zeros((2, 1, side, side), np.float32) for side in (64, 32)]
    pooled, order = np.empty((2, 6, 1, 1, 1), np.float32), np.empty((2, 6), np.int32)
    with on_arrays.on_device(driver, [boxes, *features], [pooled, order]) as (source, target, stream):
        pyramid = Pyramid(source[1:], [level.shape for level in features], False, 0)
        kernels_for(driver).roi_align(op, source[0], 6, pyramid, *target, stream)
    assert order.tolist() == [[2, 4, 5, 1, 3, 0], [8, 10, 11, 7, 9, 6]]


def test_roi_align_samples_bin_centres_with_no_half_pixel_shift(driver):
    ramp = np.tile(np.arange(8, dtype=np.float32), (1, 1, 8, 1))  # each pixel holds its own x
    op, box = MultiLevelRoIAlign(2, 2, 1, 0, (1.0,), (0.0,)), np.array([[[1, 1, 5, 5]]], np.float32)
    assert on_arrays.roi_align(driver, op, box, [ramp], "LINEAR")[0, 0, :, :, 0].tolist() == [[2, 4], [2, 4]]


@pytest.mark.parametrize("layout", ["HWC", "LINEAR"])
@pytest.mark.parametrize("kind", oracles.POOLERS)
def test_roi_align_survives_wild_boxes(driver, layout, kind):
    op, _, features, _ = oracles.roi_align_case(kind)
    boxes = np.random.default_rng(3).choice(WILD, (2, 100, 4))
    assert np.isfinite(on_arrays.roi_align(driver, op, boxes, features, layout)).all()


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(
    ("frame", "size"), [((40, 30), (131, 96)), ((333, 217), (100, 65)), ((160, 96), (160, 96)), ((1, 1), (5, 5))]
)
def test_resize_is_pytorchs(driver, frame, size, antialias):
    image = np.random.default_rng(4).integers(0, 256, (*frame[::-1], 3), np.uint8)
    canvas, written = on_arrays.resize(driver, image, (160, 96), size, antialias)
    planes = torch.tensor(image).permute(2, 0, 1)[None].float()
    scaled = torch.nn.functional.interpolate(planes, size[::-1], mode="bilinear", antialias=antialias)
    expected = np.zeros((96, 160, 3))
    expected[: size[1], : size[0]] = scaled[0].permute(1, 2, 0)
    np.testing.assert_allclose(canvas, expected, atol=0.51)
    assert written.tolist() == list(size)


def test_resize_puts_pixel_centres_at_half_integers(driver):
    frame = np.array([[[0] * 3, [100] * 3]], np.uint8)
    assert on_arrays.resize(driver, frame, (4, 1), (4, 1), False)[0][0, :, 0].tolist() == [0, 25, 75, 100]
