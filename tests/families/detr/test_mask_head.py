"""Panoptic DETR against transformers' DetrForSegmentation and its post-processing."""

import argparse
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from detrt import Detector, DetrtError, build_engine, finetune, tune
from detrt.building import engine_check
from detrt.calibration.network import Network
from detrt.core.segment_matching import LIKE_MASKS, SAME_MASKS, compare_segments
from detrt.engines.library import RTX
from detrt.engines.sidecar import Sidecar
from detrt.export.checkpoints import renamed
from detrt.export.parity import compare_with_pytorch
from detrt.families.detr.views import DetrViews
from detrt.families.loading import load_detector
from detrt.graph import half
from detrt.graph.model import load_model
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.stages import stages_of
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from tests.doubles import bindings
from tests.doubles.host_driver import HostDriver
from tests.support import panoptic
from tests.support.checkpoints import SMALL, original_format
from tests.support.emulated import open_gpu
from tests.support.half import simulate_half


def test_the_segments_are_those_of_transformers_on_a_padded_canvas(panoptic_model, panoptic_onnx):
    frames = panoptic.frames()
    found = detect_each(CpuBackend(panoptic_onnx), frames)
    for frame, ours in zip(frames, found, strict=True):
        theirs = panoptic.transformers_segments(panoptic_model, frame, panoptic.CANVAS, panoptic.STUFF)
        panoptic.assert_same_segments(theirs, ours)
    kept = [each.segments.id[each.confidence > panoptic.THRESHOLD] for each in found]
    assert sum(len(set(ids) - {0}) for ids in kept) >= 6
    assert any(0 in ids for ids in kept)  # some were dropped
    assert any(len(set(ids[ids > 0])) < np.count_nonzero(ids) for ids in kept)  # and some merged


@pytest.mark.parametrize("dilation", [False, True])
def test_every_kind_of_checkpoint_gives_transformers_masks(tmp_path, dilation):
    torch.manual_seed(0)
    backbone = {"backbone_config": transformers.ResNetConfig(depths=[1] * 4, out_indices=[1, 2, 3, 4])}
    options = SMALL | {"d_model": 128, "encoder_attention_heads": 8, "decoder_attention_heads": 8, "num_labels": 250}
    config = transformers.DetrConfig(**options, **{"dilation": True} if dilation else backbone)
    model = transformers.DetrForSegmentation(config).eval()
    for name, tensor in model.state_dict().items():
        if "backbone" not in name:
            tensor.add_(torch.randn_like(tensor) * 0.05)
    model.save_pretrained(tmp_path)  # under the names of transformers 4, which for the mask head are the original's
    given = [torch.nn.DataParallel(model), tmp_path]
    if dilation:
        head = safetensors.torch.load_file(tmp_path / "model.safetensors")
        state = renamed(original_format(model.detr), {"^": "detr."})
        state |= {name: tensor for name, tensor in head.items() if not name.startswith("detr.")}
        assert {"mask_head.lay1.weight", "bbox_attention.q_linear.bias", "detr.class_embed.bias"} <= state.keys()
        torch.save({"model": state, "args": argparse.Namespace(dilation=True)}, tmp_path / "original.pth")
        given.append(tmp_path / "original.pth")

    pixels, mask, size = torch.randn(1, 3, 96, 128), torch.zeros(1, 96, 128), torch.tensor([[90, 70]])
    mask[:, :70, :90] = 1
    with torch.no_grad():
        expected = model(pixel_values=pixels, pixel_mask=mask)
        for each in given:
            ours = load_detector(each, segments=5).model
            best = ours.rank(expected.logits, size)[2][0, :5]
            torch.testing.assert_close(
                ours.segment(pixels, size)[2], expected.pred_masks[:, best], atol=1e-3, rtol=1e-3
            )
            assert ours.panoptic.stuff == tuple(range(91, 250))
    for settings, message in (
        ({"segments": 18}, "gives 17 detections"),
        ({"stuff": [250]}, "end at 249"),
        ({"nms_iou": 0.5}, "cannot be set"),
    ):
        with pytest.raises(DetrtError, match=message):
            load_detector(model, **settings)


def test_too_few_masks_are_reported_once(panoptic_onnx, caplog):
    crowded = np.tile(panoptic.frames()[0], (2, 4, 1))
    with Detector(panoptic_onnx, backend="cpu") as detect:
        found = detect.batch([crowded, crowded])[0]
    confident = int((found.confidence > panoptic.THRESHOLD).sum())
    assert found.segments.left_out == confident - panoptic.QUERIES > 0
    assert not found.segments.id[panoptic.QUERIES :].any()
    assert caplog.text.count(f"has {confident} queries over") == 1


def test_masks_are_not_trained_or_tuned(panoptic_model, panoptic_onnx, labelled, tmp_path):
    with pytest.raises(DetrtError, match="judges only boxes"):
        tune(panoptic_onnx, labelled, tmp_path / "a.onnx", target="cpu")
    with pytest.raises(DetrtError, match="trains no masks"):
        finetune(panoptic_model, labelled, tmp_path / "a.pth")


def test_fp16_keeps_the_segments_and_ranks_queries_in_fp32(panoptic_onnx):
    model = load_model(panoptic_onnx)[0]
    half.mark_trunk(model)
    trunk = {node.op_type for node in model.graph.node if node.name.startswith(half.TRUNK_MARK)}
    assert not trunk & {"TopK", "InstanceNormalization", "Sigmoid", "ArgMax", "ReduceSum"}
    rounded = simulate_half(load_model(panoptic_onnx)[0])
    sides = (detect_each(CpuBackend(each, as_is=True), panoptic.frames()) for each in (panoptic_onnx, rounded))
    agreement = compare_segments(zip(*sides, strict=True), LIKE_MASKS)
    assert agreement.verdict == "passed", str(agreement)


def test_int8_leaves_the_mask_head_alone(panoptic_onnx):
    views = DetrViews(Anatomy(load_model(panoptic_onnx)[0]))
    stages = {stage["stage"]: stage["multiply_adds"] for stage in stages_of(views)}
    share = sum(block.share for block in Network(load_model(panoptic_onnx)[0]).blocks)
    assert stages["backbone"] <= share * sum(stages.values()) <= sum(stages.values()) - stages["mask head"]


def test_tensorrt_rtx_builds_it_and_the_gpu_runtime_is_held_to_its_segments(panoptic_onnx, tmp_path, monkeypatch):
    bindings.require(find_spec(RTX), "TensorRT-RTX is not installed")
    engine = tmp_path / "model.engine"
    build_engine(panoptic_onnx, engine, target="sm86", check=panoptic.save_frames(tmp_path))
    sidecar = Sidecar.load(engine)
    assert sidecar.manifest == load_model(panoptic_onnx)[1]

    monkeypatch.setattr(engine_check, "open_engine", lambda *_: open_gpu(panoptic_onnx, HostDriver()))
    monkeypatch.setattr(engine_check, "SLOTS", 0)
    results = engine_check._compare(engine, sidecar, sidecar.references).agreements
    assert results["of the segments"].verdict == "passed", str(results["of the segments"])


def test_moved_masks_fail_the_comparison(panoptic_onnx):
    found = detect_each(CpuBackend(panoptic_onnx), panoptic.frames()[:2])
    moved = [replace(each, segments=replace(each.segments, cells=each.segments.cells[::-1, ::-1])) for each in found]
    for tolerance in SAME_MASKS, LIKE_MASKS:
        assert compare_segments(zip(found, found, strict=True), tolerance).verdict == "passed"
        assert compare_segments(zip(found, moved, strict=True), tolerance).verdict == "failed"


def test_the_exports_check_sees_a_wrong_mask_head(panoptic_model, panoptic_onnx, tmp_path):
    loaded = load_detector(panoptic_model, segments=panoptic.QUERIES, segment_threshold=panoptic.THRESHOLD)
    loaded.original = None
    loaded.model.mask_head.out_lay.weight.data.neg_()
    results = compare_with_pytorch(loaded, panoptic_onnx, panoptic.save_frames(tmp_path)[1:2])
    assert [agreement.verdict for agreement in results.values()] == ["passed", "passed", "failed"]
