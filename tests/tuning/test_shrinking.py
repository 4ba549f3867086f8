"""The levers that are fitted to frames, on models whose redundancy is known."""

import copy

import numpy as np
import onnx.parser
import pytest
import torch

from detrt import export_onnx
from detrt.calibration.network import Network
from detrt.core.matching import drift
from detrt.evaluation import together
from detrt.evaluation.passes import batches_of, detect_all
from detrt.graph.model import load_model, manifest_of, tensor_types
from detrt.runtime.cpu import backend
from detrt.runtime.cpu.backend import CpuBackend
from detrt.tuning.bundles import resizable_groups, second_moments
from detrt.tuning.pruning import Ranking, prunable, pruned
from detrt.tuning.pyramid import pyramid_of
from detrt.tuning.shrinker import Shrinker
from tests.support import oracles
from tests.support.qdq_lint import faults


@pytest.fixture(scope="module")
def frames(labelled):
    return sorted(labelled.parent.glob("*.png"))


def shrinker(path, frames, target="cpu"):
    return Shrinker(lambda _: load_model(path)[0], frames[:32], target)


def assert_sound(model):
    """Its stated shapes are those that its operators give."""
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.fixture(scope="module")
def redundant(tiny_model, scenes, tmp_path_factory):
    """A pyramid of rank 8, and a box head whose second half is partly dead and partly a copy of its first."""
    model = copy.deepcopy(tiny_model)
    with torch.no_grad():
        for block in (*model.backbone.fpn.inner_blocks, *model.backbone.fpn.layer_blocks):
            basis = torch.linalg.qr(torch.randn(16, 8, generator=torch.Generator().manual_seed(0)))[0]
            block[0].weight.copy_(torch.tensordot(1.4 * basis @ basis.T, block[0].weight, 1))
            block[0].bias.copy_(1.4 * basis @ basis.T @ block[0].bias)
        hidden = model.roi_heads.box_head.fc6
        for values in hidden.weight, hidden.bias:
            values[32:48], values[48:] = 2 * values[:16], 0
    model.roi_heads.score_thresh = 0.01
    path = tmp_path_factory.mktemp("redundant") / "model.onnx"
    export_onnx(model, path, check=scenes, batch=2)
    return path


def test_a_pyramid_of_low_rank_is_narrowed_with_no_change_even_at_the_borders(redundant, frames):
    model = assert_sound(shrinker(redundant, frames).make({"pyramid_channels": 8}))
    original = load_model(redundant)[0]
    assert len(model.graph.node) == len(original.graph.node)
    (pooler,) = (node for node in model.graph.node if node.op_type == "MultiLevelRoIAlign")
    assert tensor_types(model.graph)[pooler.output[0]][1][-1] == 8
    expected, found = (detect_all(CpuBackend(each), frames[60:]) for each in (original, model))
    assert sum(map(len, expected)) > 100
    assert drift(zip(expected, found, strict=True)) < 0.002


def test_dead_and_copied_channels_are_removed_with_no_change(redundant, frames):
    graph, manifest = load_model(redundant)
    network = Network(graph)
    group = next(group for group in prunable(network) if group.producers[0].weight.shape == (64, 400))
    moments = second_moments(network, manifest, [group], batches_of(frames[:32], manifest.batch))
    ranking = Ranking.of(group, moments)
    assert sorted(ranking.order) == list(range(64))
    errors = dict(zip(ranking.widths, ranking.errors, strict=True))
    assert errors[32] < 1e-4
    model = assert_sound(pruned(network, moments, {ranking: 32}))
    expected, found = (detect_all(CpuBackend(each), frames[60:]) for each in (redundant, model))
    assert drift(zip(expected, found, strict=True)) < 0.002


def test_levers_stack_and_are_recorded(tiny_onnx, frames):
    levers = {"pyramid_channels": 8, "prune": 0.05, "low_rank": 0.03, "int8_share": 1.0}
    making = shrinker(tiny_onnx, frames, "tensorrt")
    narrow, thin, split = (Network(making.make(dict(list(levers.items())[:count]))) for count in (1, 2, 3))
    assert thin.macs <= 0.95 * narrow.macs
    assert split.macs <= 0.97 * thin.macs
    assert {group.channels for group in pyramid_of(thin)} == {8}
    model = assert_sound(making.make(levers))
    assert manifest_of(model).levers == levers
    assert not list(faults(model))
    again = Shrinker(lambda _: making.make({"prune": 0.02}), frames[:32], "cpu").make({"prune": 0.02})
    assert manifest_of(again).levers == {"prune": 0.0396}


def test_detr_is_pruned_in_its_backbone_and_its_feed_forward_layers(detr_onnx):
    network = Network(load_model(detr_onnx)[0])
    widths = [group.channels for group in prunable(network)]
    assert (len(widths), widths.count(2048)) == (1 + 2 * 16 + 12, 12)
    assert not pyramid_of(network)


def test_variants_run_together_share_their_backbone_and_keep_their_own_results(tiny_onnx, frames, monkeypatch):
    making, sizes = shrinker(tiny_onnx, frames), []
    variants = [{}, {"pyramid_channels": 8}, {}]
    real = backend.speed_up
    monkeypatch.setattr(
        backend, "speed_up", lambda model: sizes.append(Network(copy.deepcopy(model)).macs) or real(model)
    )
    found = together.detect_together(map(making.make, variants), batches_of(frames[:6], 1))
    merged_macs = sizes[-1]
    for levers, each in zip(variants, found, strict=True):
        oracles.assert_same_detections(detect_all(CpuBackend(making.make(levers)), frames[:6]), each, 30, at_least=12)
    assert not np.array_equal(found[0][0].confidence, found[1][0].confidence)
    assert merged_macs < sum(Network(making.make(levers)).macs for levers in variants[:2])


def test_a_linear_residual_stream_is_no_pyramid():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}> {
            a = Conv (x, w)  b = Conv (a, w)  c = Add (a, b)  y = Conv (c, w) }""")
    network = Network(onnx.shape_inference.infer_shapes(model))
    assert [(len(group.producers), group.linear) for group in resizable_groups(network)] == [(2, True)]
    assert not pyramid_of(network)
