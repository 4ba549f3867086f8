from functools import cache
from types import SimpleNamespace

import cv2
import pytest

from detrt.calibration.network import Network
from detrt.calibration.recipe import Recipe
from detrt.calibration.statistics import observe
from detrt.core.files import SAMPLE_PHOTO
from detrt.graph.model import load_model
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.video.sources import read_image
from tests.support import shapes


def prepared(path, frames):
    graph, manifest = load_model(path)
    network, step = Network(graph), manifest.batch
    recipe = Recipe.derive(
        network, observe(network, manifest, [frames[i : i + step] for i in range(0, len(frames), step)])
    )

    def apply(blocks=network.blocks, method="percentile", target="tensorrt"):
        return recipe.apply(network, manifest, blocks, method, target)

    original = cache(lambda: detect_each(CpuBackend(path), frames))
    return SimpleNamespace(path=path, network=network, recipe=recipe, apply=apply, frames=frames, original=original)


@pytest.fixture(scope="session")
def tiny(tiny_batch_onnx):
    return prepared(tiny_batch_onnx, [shapes.scene(seed)[0] for seed in range(30)])


@pytest.fixture(scope="session")
def detr(detr_onnx):
    photos = [read_image(SAMPLE_PHOTO), cv2.imread(str(SAMPLE_PHOTO.parents[2] / "examples" / "coffee.jpg"))]
    return prepared(detr_onnx, [view.copy() for photo in photos for view in (photo, photo[:, ::-1], photo[::-1])])


@pytest.fixture(params=["tiny", "detr"])
def case(request):
    return request.getfixturevalue(request.param)
