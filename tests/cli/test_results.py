import shutil
from pathlib import Path

import pytest

import detrt
from detrt.cli.results import require_json, write_json

FORMATS = Path(__file__).parents[1] / "formats"


def test_json_replaces_figures_but_no_labels_or_sidecar(labelled, tmp_path):
    model, figures = FORMATS / "v1/model.onnx", tmp_path / "figures.json"
    for result in (
        detrt.inspect(model),
        detrt.evaluate(model, labelled, backend="cpu"),
        detrt.bench([model], seconds=0.1, backend="cpu"),
    ):
        write_json(figures, result)
        require_json(figures, [])
    for other in labelled, next(FORMATS.rglob("*.engine.json")):
        shutil.copy(other, figures)
        with pytest.raises(detrt.DetrtError, match="holds no figures"):
            require_json(figures, [])


def test_inspect_lists_only_real_classes():
    assert detrt.inspect(FORMATS / "v1/model.onnx")["classes"] == {"1": "square", "2": "disc", "3": "triangle"}
