"""The real facebook/detr-resnet-50 against transformers."""

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from detrt import Detector, export_onnx
from detrt.core.detections import size_of
from detrt.core.files import SAMPLE_PHOTO
from detrt.core.matching import RAW_FRAME, compare
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, paint_canvas, resize
from detrt.video.sources import read_image
from tests.support import oracles
from tests.support import peers as common
from tests.support.references import transformers_reference


@pytest.fixture(scope="module")
def reference():
    model, processor = common.transformers_model()
    processor = type(processor).from_pretrained(common.DETR, size={"shortest_edge": 256, "longest_edge": 427})
    return transformers_reference(model, processor)


def test_same_pixels_give_transformers_detections_in_mixed_batches(detr_onnx, reference):
    backend, photo = CpuBackend(detr_onnx), read_image(SAMPLE_PHOTO)
    blank, crowded = np.full((240, 320, 3), 128, np.uint8), np.tile(photo[:400, :400], (2, 3, 1))
    frames = [photo, blank, crowded, photo[:, 40:370], photo[:333, :481]]
    frames = [resize(frame, backend.manifest.resize.scaled(size_of(frame)), True) for frame in frames]
    found = detect_each(backend, frames)
    oracles.assert_same_detections([reference(frame, (416, 416)) for frame in frames], found, 100, at_least=30)
    assert found[0].labels[0] == "person"
    assert found[2][found[2].confidence > 0.7].labels.count("person") >= 5


def test_raw_frames_on_a_fitted_canvas_give_transformers_detections(reference, tmp_path):
    photo = read_image(SAMPLE_PHOTO)
    wide = np.hstack([photo[:, :384], photo[:, 383::-1]])
    frames = [cv2.resize(wide, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for scale in (0.25, 1, 2.5)]
    export_onnx("detr-resnet-50", tmp_path / "model.onnx", like=size_of(wide), short_side=256)
    with Detector(tmp_path / "model.onnx", conf=0.1, backend="cpu") as detect:
        agreement = compare([(reference(frame, None), detect(frame)) for frame in frames], RAW_FRAME)
    assert agreement.matched >= 0.95 * (agreement.matched + agreement.swapped + agreement.missed) > 3, str(agreement)


def test_an_unused_slot_is_empty_and_finite(detr_onnx):
    backend = CpuBackend(detr_onnx)
    outputs = backend._session.run(None, paint_canvas(backend.manifest, [read_image(SAMPLE_PHOTO)]))
    assert outputs[3].tolist() == [100, 0]
    assert all(np.isfinite(output).all() for output in outputs)


def test_a_shortened_decoder_with_nms_gives_transformers_detections_without_their_duplicates(tmp_path):
    model, processor = common.transformers_model()
    path, photo = tmp_path / "model.onnx", resize(read_image(SAMPLE_PHOTO), (256, 256), True)
    assert export_onnx(model, path, size=(256, 256), short_side=256, decoder_layers=2, nms_iou=0.5).checked
    assert len(model.model.decoder.layers) == 6
    del model.model.decoder.layers[2:]
    processor = type(processor).from_pretrained(common.DETR, size={"shortest_edge": 256, "longest_edge": 427})
    every = transformers_reference(model, processor)(photo, (256, 256))
    kept = batched_nms(*map(torch.tensor, (every.xyxy, every.confidence, every.class_id)), 0.5).numpy()
    assert len(kept) < 90
    oracles.assert_same_detections([every[kept]], detect_each(CpuBackend(path), [photo]), 100, at_least=3)
