import numpy as np
import onnx.parser
import pytest

from detrt.calibration.network import Block, Layer, Network
from detrt.calibration.ranges import METHODS, choose_range
from detrt.calibration.recipe import Recipe
from detrt.calibration.rounding import round_layer
from detrt.calibration.sensitivity import keep_in_float
from detrt.calibration.statistics import observe
from detrt.datasets.split import split
from detrt.graph.model import load_model
from tests.support import shapes


def test_multiply_adds_are_counted_by_hand():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        g (float[1,4,5,5] x, float[6,2,3,3] w, float[9,7] v) => (float[1,6,7] z) <int64[3] s = {1, 6, 9}> {
            y = Conv <group = 2> (x, w)
            flat = Reshape (y, s)
            z = MatMul (flat, v)
        }""")
    assert Network(onnx.shape_inference.infer_shapes(model, data_prop=True)).macs == 6 * 9 * 18 + 6 * 7 * 9


def test_padding_and_empty_slots_do_not_count(tiny_batch_onnx):
    """A frame of one colour, in a corner of the canvas and in one slot of four. Padding would add zeros."""
    graph, manifest = load_model(tiny_batch_onnx)
    network = Network(graph)
    observed = observe(network, manifest, [[np.full((64, 192, 3), 255, np.uint8)]])
    pixels = observed[network.blocks[0].layers[0].input]
    np.testing.assert_allclose(pixels.mean, (1 - np.array(manifest.mean)) / manifest.std, rtol=2e-3)
    assert pixels.count == 64 * 192


def test_unused_proposals_do_not_count(tiny_batch_onnx):
    graph, manifest = load_model(tiny_batch_onnx)
    network = Network(graph)
    pooled = next(layer for layer in network.layers.values() if not layer.is_conv).input
    counts = [
        observe(network, manifest, [[frame]])[pooled].count for frame in (shapes.scene(0)[0], shapes.scene(0)[0][:4])
    ]
    assert 0 < counts[1] < counts[0] <= 150


@pytest.mark.parametrize("method", METHODS)
def test_a_range_keeps_the_bulk_and_drops_a_rare_outlier(method):
    values = np.append(np.random.default_rng(0).normal(size=2_000_000), 30).astype(np.float32)
    low, high = choose_range(values, np.ones(len(values), np.uint32), method)
    assert low < -3
    assert 3 < high < 20
    assert choose_range(np.abs(values), np.ones(len(values), np.uint32), method)[0] == 0


def test_compensated_rounding_beats_the_nearest_and_the_bias_removes_the_mean_error():
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(4000, 20)) @ random.normal(size=(20, 150)) + 3).astype(np.float32)
    layer = Layer("x", "y", random.normal(size=(16, 150)).astype(np.float32), np.ones(16, np.float32), 1, 0)

    def error(covariance):
        rounded = round_layer(layer, inputs.mean(0), covariance)
        return inputs @ (rounded.steps * rounded.scale[:, None] - layer.weight).T + rounded.bias - layer.bias

    nearest, compensated = error(None), error(np.cov(inputs.T))
    assert compensated.std() < 0.5 * nearest.std()
    assert np.abs(nearest.mean(0)).max() < 1e-3 * nearest.std()


def test_the_worst_blocks_per_multiply_add_stay_in_float_within_the_share():
    a, b, c, d = (Block(name, [], share) for name, share in zip("abcd", (0.05, 0.1, 0.8, 0.05), strict=True))
    damage = {a: 5.0, b: 4.0, c: 8.0, d: 0.1}
    assert keep_in_float(damage, 0.8) == [a, b]  # d would fit, but does little harm
    assert keep_in_float(damage, 0.9) == [a]
    assert keep_in_float(dict.fromkeys(damage, 0.0), 0.5) == []


def test_frames_are_held_out_in_stretches_of_time():
    parts = split([range(200), range(1000, 1050)])
    assert sorted([*parts.ranges, *parts.sensitivity, *parts.held_out]) == [*range(200), *range(1000, 1050)]
    assert [len(part) for part in parts] == [125, 25, 100]
    assert parts.sensitivity == [*range(100, 120), *range(1025, 1030)]
    assert all(split([[number] for number in range(10)]))


def test_a_recipe_survives_its_file(tiny, tmp_path):
    tiny.recipe.save(tmp_path / "a.npz")
    manifest = load_model(tiny.path)[1]
    for method in METHODS:
        assert Recipe.load(tmp_path / "a.npz").apply(tiny.network, manifest, tiny.network.blocks, method) == tiny.apply(
            method=method
        )
