"""A `tensorrt` module for the emulated GPU: NVIDIA's real bindings, with doubles for what needs a GPU.

Each double may use only the names of the real class in that version, with a number of arguments that the
real method takes. A plan holds the graph; ONNX Runtime runs its dense parts, and our plugins the rest.
DOUBLE_FAULT makes things go wrong, and DOUBLE_NEEDS names a setting without which no engine is right. DOUBLE_LOG names
a file that records each build's settings (with .int8 added for a quantised graph), and DOUBLE_COMPILED one that gains
a line whenever TensorRT-RTX would compile its kernels.
"""

import ctypes
import importlib
import inspect
import json
import os
import pickle
import re
import signal
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx

from detrt.cuda.driver import bytes_at
from detrt.graph.model import detection_nodes, tensor_types
from tests.doubles import plugin_host
from tests.doubles.bindings import real_bindings
from tests.doubles.executors import tensors_at
from tests.doubles.parser_layers import parse_layers


def _takes(real_method, count):
    """Whether an overload in a pybind11 docstring takes `count` positional arguments, self included."""
    for parameters in re.findall(r"^(?:\d+\. )?\w+\((self: .*)\) -> ", real_method.__doc__, re.MULTILINE):
        total = len(re.findall(r"(?:^|, )\w+: ", parameters))
        if total - parameters.count(" = ") <= count <= total:
            return True
    return False


def specced(real):
    class Double:
        def __init_subclass__(cls):
            for name, member in vars(cls).items():
                if inspect.isfunction(member) and (name == "__init__" or name[0] != "_"):
                    if name != "__init__" or "self: " in real.__init__.__doc__:
                        count = len(inspect.signature(member).parameters)
                        assert _takes(getattr(real, name), count), f"{real.__name__}.{name} differs"
                elif name[0] != "_":
                    assert hasattr(real, name), f"{real.__name__} has no {name}"

        def __setattr__(self, name, value):
            if name[0] != "_":
                assert getattr(real, name).fset, f"{real.__name__}.{name} is read-only"
            super().__setattr__(name, value)

    return Double


def _fault(name):
    return os.environ.get("DOUBLE_FAULT") == name


def _meets_need(network, flags):
    graph = network._model.graph
    types = tensor_types(graph)
    in_half = {node.op_type for node in graph.node if types.get(node.output[0], [0])[0] == onnx.TensorProto.FLOAT16}
    return {
        None: True,
        "PREFER": "OBEY_PRECISION_CONSTRAINTS" not in flags,
        "no fusion": "-peep:fc_h_fusion=off" in os.environ.get("__LUNOWUD", ""),
        "no plugins": not network._layers,
        "FP32 transformer": not in_half & {"MatMul", "Gemm", "Softmax"},
        "no INT8": all(node.op_type != "QuantizeLinear" for node in graph.node),
        "FP32": not in_half and "FP16" not in flags,
    }[os.environ.get("DOUBLE_NEEDS")]


def make_tensorrt(version, libcuda):
    rtx = version == "rtx"
    real = importlib.import_module("tensorrt_rtx_bindings") if rtx else real_bindings(version)
    trt = ModuleType("tensorrt")
    vars(trt).update({name: value for name, value in vars(real).items() if name[0] != "_"})
    trt.__version__ = real.__version__
    trt.DimsExprs = list  # only a real builder can make dimension expressions
    trt.registry = registry = {}
    strategies = real.ExecutionContextAllocationStrategy

    def require_context():
        assert libcuda.cuMemGetInfo_v2(*[ctypes.byref(ctypes.c_size_t())] * 2) == 0, "no context is current"

    class Registry(specced(real.IPluginRegistry)):
        def register_creator(self, creator, namespace):
            assert isinstance(creator, real.IPluginCreatorV3One)
            return registry.setdefault((creator.name, creator.plugin_version, namespace), creator) is creator

    class Network(specced(real.INetworkDefinition)):
        @property
        def num_layers(self):
            self._parsed = vars(self).get("_parsed") or parse_layers(real, self._model)
            return len(self._parsed)

        def get_layer(self, index):
            return self._parsed[index]

    class Parser(specced(real.OnnxParser)):
        num_errors = 1

        def __init__(self, network, logger):
            self._network = network

        def parse(self, data):
            network = self._network
            network._model = model = onnx.load_model_from_string(data)
            assert not model.functions, "a local function would win over the plugin"
            types = tensor_types(model.graph)
            try:
                network._layers = [
                    plugin_host.PluginLayer.build(trt, registry, n, types) for n in detection_nodes(model)
                ]
            except ValueError as error:
                self._error = error
                return False
            return True

        def get_error(self, index):
            return self._error

    class TimingCache(specced(real.ITimingCache)):
        def serialize(self):
            return memoryview(b"timings")

    class Config(specced(real.IBuilderConfig)):
        def __init__(self):
            self._flags, self._facts = {real.BuilderFlag.TF32}, {}

        def set_flag(self, flag):
            self._flags.add(flag)

        def clear_flag(self, flag):
            self._flags.discard(flag)

        def set_memory_pool_limit(self, pool, size):
            self._facts[pool.name] = size

        if rtx:

            def set_compute_capability(self, capability, index):
                assert index < self.num_compute_capabilities

        def create_timing_cache(self, data):
            self._facts["timings"] = data.decode()
            return TimingCache() if data in (b"", b"timings") else None

        def set_timing_cache(self, cache, ignore_mismatch):
            return True

    class Builder(specced(real.Builder)):
        def __init__(self, logger):
            assert isinstance(logger, real.ILogger)
            if not rtx:
                require_context()
            self._logger = logger

        def create_network(self, flags):
            network = Network()
            network._strongly_typed = bool(flags >> int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED) & 1)
            return network

        def create_builder_config(self):
            return Config()

        def build_serialized_network(self, network, config):
            monitor, model = config.progress_monitor, network._model
            assert isinstance(monitor, real.IProgressMonitor)
            monitor.phase_start("Building", None, 1)
            assert monitor.step_complete("Building", 0) is True
            monitor.phase_finish("Building")
            if _fault("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            if _fault("plugins crash") and network._layers:
                os.abort()
            sound = _meets_need(network, {flag.name for flag in config._flags})
            refuses = os.environ.get("DOUBLE_NEEDS") in ("PREFER", "FP32 transformer")  # the others give wrong boxes
            if _fault("no plan") or (refuses and not sound):
                self._logger.log(real.ILogger.ERROR, "no tactic fits")
                return None
            if log := os.environ.get("DOUBLE_LOG"):
                facts = config._facts | {
                    "flags": sorted(flag.name for flag in config._flags),
                    "strongly_typed": network._strongly_typed,
                    "half_weights": any(t.data_type == onnx.TensorProto.FLOAT16 for t in model.graph.initializer),
                    "layouts": sorted({tensor[2] for layer in network._layers for tensor in layer.inputs}),
                }
                quantised = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
                Path(log + ".int8" * quantised).write_text(json.dumps(facts))
            detailed = vars(config).get("profiling_verbosity") == real.ProfilingVerbosity.DETAILED
            return memoryview(pickle.dumps((model, network._layers, detailed, sound)))

    class Context(specced(real.IExecutionContext)):
        def set_tensor_address(self, name, address):
            assert address % 256 == 0
            kind, shape = self._types[name]
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind))
            self._tensors.update(tensors_at({name: (shape, dtype)}, {name: address}))
            return True

        if rtx:

            def set_device_memory(self, address, size):
                bytes_at(address, size)[:] = 0
                self._needs_memory = size < Engine.device_memory_size_v2

            def is_stream_capturable(self, stream):
                return True

        def execute_async_v3(self, stream):
            assert not self._needs_memory
            if _fault("plugins crash when run") and self._plan[1]:
                os.abort()
            self._calls += 1
            if _fault("empty capture") and self._calls > 2:
                return True
            if self._steps is None:
                libcuda.cuStreamSynchronize(ctypes.c_void_p(stream))  # a first run may do what capture forbids
                self._steps = plugin_host.program(trt, registry, libcuda, *self._plan[:2], self._tensors)
                if _fault("wrong boxes") or not self._plan[3]:
                    boxes = self._tensors["boxes"]
                    self._steps.append(plugin_host.on_stream(libcuda, lambda: boxes.__iadd__(15)))
            if _fault("synchronises") and libcuda.cuStreamSynchronize(ctypes.c_void_p(stream)):
                return False
            for step in self._steps:
                step(stream)
            if profiler := vars(self).get("profiler"):
                assert isinstance(profiler, real.IProfiler)
                for node in self._plan[0].graph.node:
                    profiler.report_layer_time(node.name, 1.0 if node.op_type == "Conv" else 0.01)
            return True

    class Inspector(specced(real.EngineInspector)):
        def get_engine_information(self, format):
            """One layer per convolution, in this version's schema."""
            assert format == real.LayerInformationFormat.JSON
            model, _, detailed, _ = self._plan
            rounded = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
            layers = []
            for node in (node for node in model.graph.node if node.op_type == "Conv"):
                old, new = ("Int8", "Int8") if node.input[0] in rounded else ("FP16", "Half")
                tensor = {"Format/Datatype": f"Channel major {old} format"} if version == "10.3" else {"Datatype": new}
                layers.append({"LayerType": "CaskConvolution", "Inputs": [tensor]} if detailed else node.name)
            return json.dumps({"Layers": layers})

    if rtx:

        class RuntimeCache(specced(real.IRuntimeCache)):
            _kernels = b""

            def deserialize(self, blob):
                self._kernels = blob if blob == b"kernels" else b""
                return bool(self._kernels)

            def serialize(self):
                return memoryview(self._kernels)

        class RuntimeConfig(specced(real.IRuntimeConfig)):
            def set_execution_context_allocation_strategy(self, strategy):
                self._strategy = strategy

            def create_runtime_cache(self):
                return RuntimeCache()

            def set_runtime_cache(self, cache):
                self._cache = cache
                return True

            def _compile(self):
                if not self._cache._kernels:
                    with Path(os.environ.get("DOUBLE_COMPILED", os.devnull)).open("a") as file:
                        file.write("compiled\n")
                self._cache._kernels = b"kernels"

    class Engine(specced(real.ICudaEngine)):
        def create_engine_inspector(self):
            inspector = Inspector()
            inspector._plan = self._plan
            return inspector

        @property
        def num_io_tensors(self):
            return len(self._plan[0].graph.input) + len(self._plan[0].graph.output)

        def get_tensor_name(self, index):
            return [*self._plan[0].graph.input, *self._plan[0].graph.output][index].name

        def get_tensor_dtype(self, name):
            kind = tensor_types(self._plan[0].graph)[name][0]
            return getattr(real, onnx.helper.tensor_dtype_to_np_dtype(kind).name)

        def get_tensor_shape(self, name):
            return real.Dims(tensor_types(self._plan[0].graph)[name][1])

        device_memory_size_v2 = 4096

        if rtx:

            def create_runtime_config(self):
                return RuntimeConfig()

        def create_execution_context(self, strategy=strategies.STATIC):
            if rtx and isinstance(config := strategy, RuntimeConfig):
                strategy = config._strategy
                config._compile()
            if rtx and strategy != strategies.USER_MANAGED:  # as its REQUIRE_USER_ALLOCATION demands
                return None
            context = Context()
            context._needs_memory, context._calls = strategy == strategies.USER_MANAGED, 0
            context._plan, context._types = self._plan, tensor_types(self._plan[0].graph)
            context._tensors, context._steps = {}, None
            return context

    class Runtime(specced(real.Runtime)):
        def __init__(self, logger):
            require_context()
            if _fault("old driver"):
                logger.log(real.ILogger.ERROR, "CUDA initialization failure with error: 35")
                raise TypeError("pybind11::init(): factory function returned nullptr")

        def deserialize_cuda_engine(self, data):
            engine = Engine()
            engine._plan = pickle.loads(data)
            return engine if all(layer.key in registry for layer in engine._plan[1]) else None

    vars(trt).update(Builder=Builder, OnnxParser=Parser, Runtime=Runtime, get_plugin_registry=Registry)
    return trt


def install(name, version):
    """What importing TensorRT does on an emulated machine."""
    sys.modules[name] = module = make_tensorrt(version, ctypes.CDLL("libcuda.so.1"))
    module.__spec__ = SimpleNamespace(name=name, submodule_search_locations=None, _initializing=False)
