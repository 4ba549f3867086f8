import shutil

import pytest

from detrt import export_onnx
from tests.support.hub_models import SMALL, TRAINED_D_FINE, saved, seeded


@pytest.fixture(scope="session", params=SMALL)
def each_export(request, made_once, tmp_path_factory):
    """A model type and its export from a folder, in a batch of two."""

    def export(path):
        folder = saved(tmp_path_factory.mktemp("saved"), *seeded(request.param))
        assert export_onnx(folder, path, batch=2).checked

    return request.param, made_once(f"{request.param}.onnx", export)


@pytest.fixture(scope="session")
def d_fine_onnx(made_once, scenes):
    """The small D-FINE that was trained on shapes."""

    def export(path):
        assert export_onnx(TRAINED_D_FINE, path, check=scenes).checked

    return made_once("d-fine-shapes.onnx", export)


@pytest.fixture
def d_fine_folder(tmp_path):
    return shutil.copytree(TRAINED_D_FINE, tmp_path / "folder")
