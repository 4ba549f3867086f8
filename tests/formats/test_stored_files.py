"""Files as earlier releases wrote them. They must keep opening, so never regenerate them; add a folder."""

import base64
from pathlib import Path

import pytest

from detrt.core.detections import Detections
from detrt.core.matching import ENGINE, compare
from detrt.engines.sidecar import Sidecar
from detrt.graph.model import load_model
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import decode_image
from tests.support import oracles
from tests.support.emulated import through_plugins


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("v*")), ids=lambda folder: folder.name)
def test_the_model_still_gives_the_detections_in_its_sidecar(folder):
    model, sidecar = folder / "model.onnx", Sidecar.load(folder / "model.engine")
    assert sidecar.manifest == load_model(model)[1]
    (reference,) = sidecar.references
    frames = [decode_image(base64.b64decode(reference["jpeg"]), "reference")]
    expected = [Detections.from_records(reference["detections"], sidecar.manifest.labels)]
    if sidecar.manifest.quantization:
        agreement = compare(zip(expected, detect_each(CpuBackend(model), frames), strict=True), ENGINE["fp16"])
        assert (agreement.verdict, agreement.matched >= 3) == ("passed", True)
        return
    for found in detect_each(CpuBackend(model), frames), through_plugins(model, frames):
        oracles.assert_same_detections(expected, found, sidecar.manifest.max_detections, at_least=3)
