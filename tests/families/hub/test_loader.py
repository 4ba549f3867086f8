"""The ways in, the processor's settings, and the refusals."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from detrt import DetrtError, export_onnx, finetune
from detrt.families.loading import load_detector
from detrt.graph.model import load_model
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from tests.support import pages, shapes
from tests.support.hub_models import TRAINED_D_FINE, saved, seeded
from tests.support.oracles import assert_same_detections, transformers_detections
from tests.support.preprocessing import search, write_coco

TABLES = "microsoft/table-transformer-detection"


def from_transformers(source):
    model = transformers.AutoModelForObjectDetection.from_pretrained(source).eval()
    return model, transformers.AutoImageProcessor.from_pretrained(source)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_weights(loaded, model):
    found = loaded.model.state_dict()
    assert all(torch.equal(tensor, found[name]) for name, tensor in model.named_parameters())


def test_table_transformer_finds_the_tables_that_transformers_does(tmp_path):
    size = (608, 800)
    manifest = export_onnx("table-transformer", tmp_path / "tables.onnx", size=size)
    assert manifest.labels == ("table", "table rotated")
    frames, tables = zip(*(pages.page(seed, size) for seed in range(2)), strict=True)
    model, processor = from_transformers(TABLES)
    expected = [transformers_detections(model, processor, frame) for frame in frames]
    found = detect_each(CpuBackend(tmp_path / "tables.onnx"), frames)
    assert_same_detections(expected, found, manifest.max_detections, at_least=2)
    for detections, table in zip(found, tables, strict=True):
        assert detections.xyxy[0, [0, 1, 3]] == pytest.approx(
            table[[0, 1, 3]], abs=15
        )  # the text ends short of the rules


def test_a_live_model_is_left_as_it_was_and_brings_its_processor():
    model, _ = from_transformers(TRAINED_D_FINE)
    model.train()
    loaded = load_detector(model, decoder_layers=1)
    assert (loaded.labels, loaded.resize.stretch, loaded.assumed) == (shapes.LABELS[1:], (128, 128), {})
    assert (model.training, len(model.model.decoder.layers), model.config._attn_implementation) == (True, 2, "sdpa")


def test_without_a_processor_the_usual_size_is_said_to_be_assumed(d_fine_folder):
    (d_fine_folder / "preprocessor_config.json").unlink()
    assert load_detector(d_fine_folder).assumed["stretch"] == "640x640"
    assert "stretch" not in load_detector(d_fine_folder, stretch=(128, 128)).assumed


@pytest.mark.parametrize("prefix", ["", "module.", "model."])
def test_a_checkpoint_takes_its_configuration_from_the_model_that_it_started_from(tmp_path, prefix):
    model, _ = seeded("d_fine", num_labels=5)
    torch.save({"state_dict": {prefix + name: value for name, value in model.state_dict().items()}}, tmp_path / "a.pth")
    loaded = load_detector(TRAINED_D_FINE, tmp_path / "a.pth")
    assert loaded.labels == [f"class_{index}" for index in range(5)]
    assert_same_weights(loaded, model)
    with pytest.raises(DetrtError, match=r"but not its configuration.*detrt export HUB_ID --weights"):
        load_detector(tmp_path / "a.pth")


@pytest.mark.parametrize("model_type", ["d_fine", "rf_detr", "table-transformer"])
def test_the_weights_file_of_a_folder_finds_the_configuration_beside_it(model_type, tmp_path):
    model, processor = seeded(model_type)
    loaded = load_detector(saved(tmp_path, model, processor) / "model.safetensors")
    assert (loaded.resize, loaded.assumed) == (load_detector(tmp_path).resize, {})
    assert_same_weights(loaded, model)


def test_half_precision_weights_are_read(d_fine_folder):
    model, processor = from_transformers(TRAINED_D_FINE)
    assert_same_weights(load_detector(saved(d_fine_folder, model.half(), processor)), model.float())


def test_a_wrapper_may_only_pass_the_results_on():
    class Wrapper(torch.nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.model = from_transformers(TRAINED_D_FINE)[0]
            self.gain = gain

        def forward(self, pixel_values, pixel_mask=None):
            return self.model(pixel_values * self.gain, pixel_mask)

    assert load_detector(Wrapper(1)).architecture == "D-FINE"
    with pytest.raises(DetrtError, match="not those of the detector inside it"):
        load_detector(Wrapper(2))


@pytest.mark.parametrize(
    "settings",
    [
        {"do_normalize": True, "image_mean": [0.2, 0.3, 0.4], "size": {"height": 96, "width": 160}},
        {"size": {"max_height": 128, "max_width": 128}, "do_pad": True, "pad_size": {"height": 128, "width": 128}},
    ],
    ids=["normalised and oblong", "padded"],
)
def test_the_processors_settings_are_followed(d_fine_folder, tmp_path, settings):
    edit(d_fine_folder / "preprocessor_config.json", **settings)
    manifest = export_onnx(d_fine_folder, tmp_path / "a.onnx")
    frames = [shapes.scene(seed, manifest.canvas)[0] for seed in range(3)]
    expected = [transformers_detections(*from_transformers(d_fine_folder), frame) for frame in frames]
    assert manifest.checked
    assert_same_detections(expected, detect_each(CpuBackend(tmp_path / "a.onnx"), frames), 30, at_least=9)


def test_another_size_and_fewer_layers_still_find_the_shapes(tmp_path, scenes):
    path = tmp_path / "a.onnx"
    assert export_onnx(TRAINED_D_FINE, path, size=(160, 128), decoder_layers=1, nms_iou=0.7, check=scenes).checked
    assert load_model(path)[1].resize.stretch == (160, 128)
    frame, xyxy, _ = shapes.scene(7, count=1)
    assert detect_each(CpuBackend(path), [frame])[0].xyxy[0] == pytest.approx(xyxy[0], abs=8)


def test_it_gives_no_more_detections_than_its_processor():
    assert load_detector(TRAINED_D_FINE, detections=5).selection.detections == 5
    with pytest.raises(DetrtError, match="gives 30"):
        load_detector(TRAINED_D_FINE, detections=31)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own.*never runs"),
        ("config.json", {"model_type": "yolos"}, "yolos.*does not support"),
        ("config.json", {"decoder_layers": 3}, "does not fit its D-FINE configuration: it lacks"),
        ("config.json", {"decoder_ffn_dim": 7}, "has other shapes for"),
        ("config.json", {"d_model": "wide"}, "cannot use the configuration"),
        ("preprocessor_config.json", {"resample": 3}, "bicubic filter"),
        ("preprocessor_config.json", {"image_processor_type": "YolosImageProcessor"}, "YolosImageProcessor.*cannot"),
        ("preprocessor_config.json", {"size": {"height": 100, "width": 100}}, "multiples of 16, not 100x100"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 128, "longest_edge": 999}}, "needs one size"),
        ("preprocessor_config.json", {"size": None}, "needs one size"),
        ("preprocessor_config.json", {"do_pad": True, "pad_size": {"height": 160, "width": 160}}, "and then pads"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(d_fine_folder, file, changes, message):
    edit(d_fine_folder / file, **changes)
    with pytest.raises(DetrtError, match=message):
        load_detector(d_fine_folder)


def test_damaged_weights_are_refused(d_fine_folder):
    path = d_fine_folder / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    state["model.enc_score_head.bias"][0] = torch.nan
    save_file(state, path)
    with pytest.raises(DetrtError, match=r"NaN or infinity in .*enc_score_head\.bias"):
        load_detector(d_fine_folder)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(DetrtError, match="truncated"):
        load_detector(d_fine_folder)


def test_detrs_own_options_are_refused():
    with pytest.raises(DetrtError, match="heads"):
        load_detector(TRAINED_D_FINE, heads=4)


def test_two_stage_deformable_detr_exports(tmp_path):
    """It clips one tensor twice, which the exporter stumbles over."""
    model, _ = seeded("deformable_detr", two_stage=True, with_box_refine=True, two_stage_num_proposals=30)
    assert export_onnx(model, tmp_path / "a.onnx", short_side=128, size=(128, 128)).checked


def test_labelled_images_find_the_size_that_a_folder_lacks(d_fine_folder, tmp_path):
    (d_fine_folder / "preprocessor_config.json").unlink()
    data = write_coco(tmp_path, [shapes.scene(seed) for seed in range(10)])
    edit(d_fine_folder / "config.json", id2label={"0": "kind 1", "1": "kind 2", "2": "kind 3"}, label2id=None)
    given = {"normalise": "once", "pixel_range": 1, "channel_order": "rgb"}
    assert search(d_fine_folder, data, **given) == {"stretch": (160, 160)}


def test_a_fine_tuned_checkpoint_keeps_the_size_that_it_was_trained_at(tmp_path):
    data = write_coco(tmp_path, [shapes.scene(seed) for seed in range(4)])
    folder = saved(tmp_path / "folder", *seeded("conditional_detr", num_labels=7))
    finetune(folder, data, tmp_path / "new.pth", val=data, epochs=1, short_side=64)
    loaded = load_detector(tmp_path / "new.pth")
    assert (loaded.resize.short_side, loaded.resize.long_side, loaded.assumed) == (64, 96, {})


def test_the_padded_size_follows_the_short_side(d_fine_folder):
    sizes = {"size": {"max_height": 128, "max_width": 128}, "pad_size": {"height": 128, "width": 128}}
    edit(d_fine_folder / "preprocessor_config.json", do_pad=True, **sizes)
    assert load_detector(d_fine_folder, short_side=96).padded_size == (96, 96)


def test_a_processor_that_was_saved_for_tensors_on_a_gpu_is_read(d_fine_folder):
    edit(d_fine_folder / "preprocessor_config.json", do_rescale=False, device="cuda")
    loaded = load_detector(d_fine_folder)
    assert (loaded.std, "pixel_range" in loaded.assumed) == ((1, 1, 1), True)


def test_one_mean_serves_every_channel():
    assert load_detector(TRAINED_D_FINE, mean=[0.1], std=[0.9]).mean == (0.1, 0.1, 0.1)


def test_bgr_order_reaches_both_stems_of_deimv2_on_dinov3(tmp_path):
    vit = {"model_type": "dinov3_vit", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    levels = {"feat_strides": [8, 16, 32], "num_feature_levels": 3, "decoder_n_points": [3] * 3}
    widths = {"encoder_in_channels": [32] * 3, "decoder_in_channels": [32] * 3, "encode_proj_layers": [2]}
    folder = saved(tmp_path, *seeded("deimv2", backbone_config=vit | {"out_indices": [1, 2, 3]}, **levels, **widths))
    frame, size = shapes.scene(0, (128, 128))[0], (128, 128)
    expected = load_detector(folder).reference(frame[..., ::-1], size, size)
    found = load_detector(folder, channel_order="bgr").reference(frame, size, size)
    assert_same_detections([expected], [found], 30, at_least=20)


def test_a_mask_head_is_refused_by_name(tmp_path):
    detector, processor = seeded("rf_detr")
    model = transformers.RfDetrForInstanceSegmentation(detector.config)
    for given in model, saved(tmp_path, model, processor):
        with pytest.raises(DetrtError, match="with a mask head, which detrt does not support"):
            load_detector(given)
