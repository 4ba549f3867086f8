"""The plugins, on NVIDIA's real bindings and the emulated GPU."""

import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from detrt.cuda.launchers import kernels_for
from detrt.engines import plugins
from detrt.engines.plugin_nodes import to_plugins
from detrt.graph.lowering import operator_of
from detrt.graph.model import detection_nodes, load_model
from detrt.runtime.gpu.backend import GpuBackend
from tests.doubles import bindings, plugin_host
from tests.doubles.executors import GraphExecutor
from tests.doubles.host_driver import HostDriver
from tests.doubles.tensorrt_double import make_tensorrt
from tests.support import oracles, shapes
from tests.support.emulated import build_layers


@pytest.fixture(scope="module")
def host():
    return HostDriver()


@pytest.fixture(scope="module", params=bindings.VERSIONS)
def trt(request, host):
    bindings.require_bindings(request.param)
    module = make_tensorrt(request.param, host.library)
    plugins.register(module, kernels_for(host))
    return module


@pytest.fixture(scope="session")
def from_torchvision(request, tiny_batch_onnx, made_once):
    """Inputs and torchvision's results, for the model and for its last NMS. A file takes them where PyTorch is not."""

    def make(path):
        from tests.support.references import scaled_frames_and_references

        model, manifest = load_model(tiny_batch_onnx)
        frames = list(shapes.awkward_frames().values())[:4]
        detections = scaled_frames_and_references(request.getfixturevalue("tiny_model"), manifest, frames)
        op = operator_of(detection_nodes(model)[2])
        cases = [oracles.clustered_boxes(np.random.default_rng(0), shape) for shape in [(1, 2, 40), (3, 5, 70)]]
        results = {"detections": detections, "nms": [(inputs, oracles.nms(op, *inputs)) for inputs in cases]}
        path.write_bytes(pickle.dumps(results, protocol=4))  # numpy 1 cannot read numpy 2's arrays in protocol 5

    return pickle.loads(made_once("from_torchvision.pickle", make).read_bytes())


@pytest.fixture
def rewritten(tiny_batch_onnx):
    model, manifest = load_model(tiny_batch_onnx)
    assert to_plugins(model) == plugins.PLUGINS
    return model, manifest


@pytest.mark.parametrize("layouts", [("HWC8", "HWC", "LINEAR"), ("LINEAR",)], ids=["channels-last", "planar"])
def test_the_rewritten_model_detects_what_torchvision_does(trt, host, rewritten, from_torchvision, layouts):
    model, manifest = rewritten
    layers = build_layers(trt, model, layouts=layouts)
    assert {layout for _, _, layout in layers[1].inputs[1:]} == {"HWC" if len(layouts) > 1 else "LINEAR"}
    frames, expected = from_torchvision["detections"]
    backend = GpuBackend(manifest, host, lambda at: GraphExecutor(host, model, manifest, at, trt, layers))
    for _ in range(3):  # the third is captured, which no allocation, wait or compilation would survive
        launches = host.library.hostGraphLaunches()
        oracles.assert_same_detections(expected, backend.submit(frames)(), manifest.max_detections, at_least=20)
    assert host.library.hostGraphLaunches() == launches + 1
    backend.close()


def test_a_wrong_field_name_is_caught(trt, rewritten, capfd):
    model, _ = rewritten
    next(a for a in detection_nodes(model)[0].attribute if a.name == "iou_threshold").name = "iou_thresh"
    with pytest.raises(ValueError, match="could not create the plugin DetrtBatchedNMS"):
        build_layers(trt, model)
    assert "was given no iou_threshold" in capfd.readouterr().err


def test_every_field_is_one_number(trt, rewritten):
    """Under numpy 2, TensorRT 10.3's bindings read a longer one as its first number repeated."""
    layers = build_layers(trt, rewritten[0])
    assert {value.size for layer in layers for value in layer.fields.values()} == {1}


def test_formats_never_mix_and_boxes_stay_fp32(trt, rewritten):
    layer = build_layers(trt, rewritten[0])[1]
    plugin = plugin_host.create(trt, trt.registry, layer.key, layer.fields, trt.TensorRTPhase.BUILD)
    count = len(layer.inputs)

    def accepted(position, first=(np.float16, "HWC8")):
        options = [
            (dtype, layout) for dtype in (np.float32, np.float16) for layout in ("LINEAR", "HWC", "HWC8", "CHW2")
        ]
        tensors = [(first[0], [1], first[1])] * (count + 1)
        return {
            (dtype, layout)
            for dtype, layout in options
            for trial in [[*tensors[:position], (dtype, [1], layout), *tensors[position + 1 :]]]
            if plugin.supports_format_combination(position, plugin_host.describe(trt, trial), count)
        }

    assert accepted(0) == {(np.float32, "LINEAR")}
    assert accepted(1) == {(np.float16, "HWC8"), (np.float32, "HWC"), (np.float16, "LINEAR"), (np.float32, "LINEAR")}
    assert accepted(2) == {(np.float16, "HWC8")}
    assert accepted(count) == {(np.float16, "LINEAR")}


def test_one_plugin_follows_a_change_of_shape(trt, host, rewritten, from_torchvision):
    layer = build_layers(trt, rewritten[0])[2]
    plugin = plugin_host.create(trt, trt.registry, layer.key, layer.fields, trt.TensorRTPhase.RUNTIME)
    for inputs, expected in from_torchvision["nms"]:
        outputs = [plugin_host.dirty(array.shape, array.dtype) for array in expected]
        dynamic = [
            plugin_host.describe(trt, [(a.dtype, a.shape, "LINEAR") for a in side]) for side in (inputs, outputs)
        ]
        workspace = plugin_host.dirty([plugin.get_workspace_size(*dynamic)])
        descs = [[tensor.desc for tensor in side] for side in dynamic]
        plugin.on_shape_change(*descs)
        with host.current():
            stream = host.create_stream()
            addresses = [[array.ctypes.data for array in side] for side in (inputs, outputs)]
            plugin.enqueue(*descs, *addresses, workspace.ctypes.data, stream)
            host.synchronize(stream)
            host.destroy_stream(stream)
        np.testing.assert_equal(outputs, expected)
        assert plugin_host.intact(workspace)


def test_every_method_overrides_one_that_tensorrt_calls(trt):
    bases = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    for behaviour in plugins._Nms, plugins._RoiAlign:
        methods = {
            name for name in dir(behaviour) if name[0] != "_" and name not in ("operator", "output_count", "version")
        }
        assert methods <= {name for base in bases for name in dir(base)}


def test_an_engine_with_version_1_of_roi_align_still_runs(trt, host, rewritten, from_torchvision):
    model, manifest = rewritten
    layers = build_layers(trt, model)
    layers[1] = replace(layers[1], key=("DetrtMultiLevelRoIAlign", "1", ""), workspace=0)
    frames, expected = from_torchvision["detections"]
    with closing(
        GpuBackend(manifest, host, lambda at: GraphExecutor(host, model, manifest, at, trt, layers))
    ) as backend:
        oracles.assert_same_detections(expected, backend.submit(frames)(), manifest.max_detections, at_least=20)
