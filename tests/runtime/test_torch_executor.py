"""The GPU back end and all three kernels around PyTorch's dense layers, which needs no TensorRT or export."""

import copy
from contextlib import closing

import torch

from detrt.families.faster_rcnn.loaded import LoadedFasterRCNN
from detrt.runtime.backend import detect_each
from tests.doubles.host_driver import HostDriver
from tests.support import oracles, shapes
from tests.support.references import scaled_frames_and_references
from tests.support.torch_executor import torch_backend


def test_detects_what_torchvision_does(driver, tiny_model, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = "cpu" if isinstance(driver, HostDriver) else "cuda"
    with closing(
        torch_backend(LoadedFasterRCNN(copy.deepcopy(tiny_model), "tiny"), (192, 192), driver, device)
    ) as backend:
        frames, expected = scaled_frames_and_references(tiny_model, backend.manifest, shapes.awkward_frames().values())
        oracles.assert_same_detections(expected, detect_each(backend, frames), 30, at_least=30)
