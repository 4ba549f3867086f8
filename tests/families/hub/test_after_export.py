"""The other verbs, on the small D-FINE that was trained on shapes and so gives real detections."""

import json
from importlib.util import find_spec

import pytest
import transformers

from detrt import DetrtError, build_engine, calibrate, evaluate, export_onnx, finetune, tune
from detrt.engines.library import RTX
from detrt.families.loading import load_detector
from detrt.graph.model import load_model
from detrt.tuning import levers
from tests.doubles import bindings
from tests.support import qdq_lint, shapes
from tests.support.half import agreement_in_half, largest_half_values
from tests.support.hub_models import SMALL, TRAINED_D_FINE, saved, seeded, untrained
from tests.support.plan_costs import cost_of
from tests.support.preprocessing import write_coco


def test_fp16_keeps_its_detections(d_fine_onnx, tmp_path):
    frames = [shapes.scene(seed)[0] for seed in range(30)]
    assert max(largest_half_values(d_fine_onnx, frames[:1]).values()) < 65504 / 4
    agreement = agreement_in_half(d_fine_onnx, frames, tmp_path)
    assert (agreement.verdict, agreement.matched > 60) == ("passed", True), str(agreement)


def test_int8_keeps_its_ap_and_builds(d_fine_onnx, labelled, tmp_path):
    path = tmp_path / "int8.onnx"
    calibrate(d_fine_onnx, labelled.parent, path)
    assert not qdq_lint.faults(load_model(path)[0])
    assert evaluate(path, labelled, against=d_fine_onnx)["difference"]["high"] > -1
    bindings.require(find_spec(RTX), "TensorRT-RTX is not installed")
    assert build_engine(path, tmp_path / "a.engine", target="sm86").precision == "int8"
    assert cost_of(path, "int8").host_waits == 0


def test_tune_tries_the_size_and_the_decoder(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(levers, "_SIZE_SHARES", [0.75])
    monkeypatch.setattr(levers, "_SPLIT_SHARES", [])
    monkeypatch.setattr(levers, "_PRUNED_SHARES", [])
    trained = transformers.AutoModelForObjectDetection.from_pretrained(TRAINED_D_FINE)
    model, processor = untrained("d_fine", decoder_layers=3, id2label=trained.config.id2label)
    state = trained.state_dict()
    repeated = {name.replace("decoder.layers.1.", "decoder.layers.2."): tensor for name, tensor in state.items()}
    repeated |= {name.replace("class_embed.1.", "class_embed.2."): tensor for name, tensor in state.items()}
    model.load_state_dict(repeated | state, strict=False)
    folder = saved(tmp_path / "folder", model, processor)
    result = tune(folder, labelled, tmp_path / "a.onnx", target="tensorrt", max_drop=40)
    assert {"input size", "decoder layers"} <= set(result["levers"])
    manifest = load_model(tmp_path / "a.onnx")[1]
    assert (manifest.resize.stretch, manifest.levers["decoder_layers"], manifest.checked) == ((96, 96), 2, True)


def test_finetune_learns_new_classes_and_its_checkpoint_exports(tmp_path):
    data = write_coco(tmp_path, [shapes.scene(seed) for seed in range(64)])  # its classes have other names
    history = finetune(TRAINED_D_FINE, data, tmp_path / "new.pth", epochs=6, lr=2e-3)
    assert history[0]["ap50"] < 40 < 60 < history[-1]["ap50"]
    manifest = export_onnx(tmp_path / "new.pth", tmp_path / "new.onnx")
    assert (manifest.labels, manifest.assumed, manifest.checked) == (("kind 1", "kind 2", "kind 3"), {}, True)
    assert evaluate(tmp_path / "new.onnx", data)["ap50"] > 55


@pytest.mark.parametrize("model_type", SMALL)
def test_every_type_trains_with_its_own_loss(model_type, tmp_path):
    data = write_coco(tmp_path, [shapes.scene(seed, count=1 + seed % 2) for seed in range(4)])
    content = json.loads(data.read_text())
    content["categories"].append({"id": 9, "name": "a fourth"})
    content["annotations"][0]["category_id"] = 9  # which leaves the first image with this class alone
    del content["annotations"][3]  # and the third with none
    data.write_text(json.dumps(content))
    folder = saved(tmp_path / "folder", *seeded(model_type, num_labels=7))
    finetune(folder, data, tmp_path / "new.pth", val=data, epochs=1, train_batch=2)
    before, after = load_detector(folder), load_detector(tmp_path / "new.pth")
    assert (after.labels[-1], after.resize, after.architecture) == ("a fourth", before.resize, before.architecture)
    weights = [loaded.model.model.decoder.layers[0].parameters() for loaded in (before, after)]
    assert any((old != new).any() for old, new in zip(*weights, strict=True))


def test_a_shortened_decoder_is_not_trained(labelled, tmp_path):
    with pytest.raises(DetrtError, match="trained whole"):
        finetune(TRAINED_D_FINE, labelled, tmp_path / "new.pth", decoder_layers=1)
