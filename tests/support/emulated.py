"""Models on the emulated GPU."""

from contextlib import closing

from detrt.cuda.launchers import kernels_for
from detrt.engines import plugins
from detrt.engines.plugin_nodes import to_plugins
from detrt.graph.model import detection_nodes, load_model, tensor_types
from detrt.runtime.backend import detect_each
from detrt.runtime.gpu.backend import GpuBackend
from tests.doubles import bindings, plugin_host
from tests.doubles.executors import GraphExecutor
from tests.doubles.host_driver import HostDriver
from tests.doubles.tensorrt_double import make_tensorrt


def build_layers(trt, model, **options):
    types = tensor_types(model.graph)
    return [plugin_host.PluginLayer.build(trt, trt.registry, n, types, **options) for n in detection_nodes(model)]


def through_plugins(path, frames):
    bindings.require_bindings("11.4")
    host, (graph, manifest) = HostDriver(), load_model(path)
    trt = make_tensorrt("11.4", host.library)
    plugins.register(trt, kernels_for(host))
    to_plugins(graph)
    layers = build_layers(trt, graph)
    with closing(GpuBackend(manifest, host, lambda at: GraphExecutor(host, graph, manifest, at, trt, layers))) as gpu:
        return detect_each(gpu, frames)


def open_gpu(path, driver, executor=GraphExecutor):
    model, manifest = load_model(path)
    return GpuBackend(manifest, driver, lambda at: executor(driver, model, manifest, at))
