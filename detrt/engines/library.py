"""Loads TensorRT or TensorRT-RTX. Every difference between them and their versions is in this module."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from detrt.core.errors import DetrtError, GpuUnavailableError, install_command
from detrt.core.precisions import PRECISIONS
from detrt.cuda.machine import install_advice
from detrt.engines.compiled_cache import CompiledCache
from detrt.engines.fallbacks import PREFER_CONSTRAINTS, BuildSettings

log = logging.getLogger(__name__)

STANDARD = "tensorrt"
RTX = "tensorrt_rtx"
TITLES = {STANDARD: "TensorRT", RTX: "TensorRT-RTX"}
_JETSON_TARGETS = {53, 62, 72, 87, 110}
_TYPE_NAMES = {"INT8": "INT8", "HALF": "FP16", "FP16": "FP16", "FLOAT": "FP32", "FP32": "FP32"}


@dataclass(frozen=True)
class Library:
    """A loaded TensorRT or TensorRT-RTX."""

    name: str  # STANDARD or RTX
    api: Any
    logger: Any  # TensorRT takes one per process

    def __str__(self) -> str:
        return f"{TITLES[self.name]} {self.version}"

    @property
    def version(self) -> str:
        return str(self.api.__version__)

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def has_plugins(self) -> bool:
        return self.name == STANDARD

    @property
    def times_kernels(self) -> bool:
        """TensorRT-RTX compiles its kernels on first load instead, and has no use for a timing cache."""
        return self.name == STANDARD

    @property
    def fuses_gathers(self) -> bool:
        """Whether it is known to fuse a gather with the sum after it, so that what is gathered is never stored."""
        return self.name == RTX

    def pins_layers(self, precision: str) -> bool:
        """Whether a reduced precision is a builder flag, from which the delicate layers must be held back."""
        return PRECISIONS[precision].half and not self.strongly_typed(precision)

    def strongly_typed(self, precision: str) -> bool:
        """Whether precision is read from the graph, or else asked for with builder flags.

        Strong typing is complete from 10.12, but up to 10.16 it fails on Orin for INT8 with FP16 scales.
        """
        first_sound_release = (11, 0) if PRECISIONS[precision].quantised else (10, 12)
        return self.name == RTX or self.release >= first_sound_release

    def start(self, kind: Any) -> Any:
        """Makes a `kind`: a Builder or a Runtime. The bindings raise TypeError if TensorRT cannot start CUDA."""
        try:
            return kind(self.logger)
        except TypeError as error:
            raise GpuUnavailableError(f"{self} does not start ({self.recent_errors()}). {install_advice()}") from error

    def tensors(self, engine: Any) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and type of each input and output. Asking for a name that it lacks gives a shape that raises."""
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        return {name: (tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name)) for name in names}

    def create_network(self, builder: Any, precision: str) -> Any:
        flag = self.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return builder.create_network(1 << int(flag) if self.strongly_typed(precision) else 0)

    def configure(self, config: Any, settings: BuildSettings, target: int | None) -> None:
        flags = self.api.BuilderFlag
        quantised = PRECISIONS[settings.precision].quantised
        config.clear_flag(flags.TF32)  # on by default, and too coarse for what we keep in FP32
        if self.pins_layers(settings.precision):
            config.set_flag(flags.FP16)
            lenient = PREFER_CONSTRAINTS in settings.safeguards
            config.set_flag(flags.PREFER_PRECISION_CONSTRAINTS if lenient else flags.OBEY_PRECISION_CONSTRAINTS)
            if quantised:
                config.set_flag(flags.INT8)
        if quantised:  # or the engine cannot say what its layers became
            config.profiling_verbosity = self.api.ProfilingVerbosity.DETAILED
        if self.name == RTX:
            config.set_flag(flags.REQUIRE_USER_ALLOCATION)  # or the engine cannot be captured
            config.num_compute_capabilities = 1
            capability = getattr(self.api.ComputeCapability, f"SM{target}" if target else "CURRENT")
            config.set_compute_capability(capability, 0)

    def create_context(
        self, engine: Any, allocate: Callable[[int], int], compiled: CompiledCache, dependencies: list[Any]
    ) -> Any:
        """None if it fails. What the context points to is added to `dependencies`, which must outlive it.

        TensorRT-RTX compiles its kernels here unless `compiled` has them, and must be given its scratch memory.
        """
        if self.name == STANDARD:
            return engine.create_execution_context()
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self.api.ExecutionContextAllocationStrategy.USER_MANAGED)
        kernels = config.create_runtime_cache()
        dependencies += [kernels, config]
        stored = compiled.read()
        known = bool(stored) and kernels.deserialize(stored)  # it refuses those of another driver
        config.set_runtime_cache(kernels)
        context = engine.create_execution_context(config)
        if context is None:
            return None
        if not known:
            compiled.write(kernels.serialize())
        if size := engine.device_memory_size_v2:
            context.set_device_memory(allocate(size), size)
        return context

    def can_capture(self, context: Any, stream: int) -> bool:
        """Standard TensorRT cannot be asked; there, a capture that fails is the answer."""
        return self.name == STANDARD or bool(context.is_stream_capturable(stream))

    def layer_precisions(self, engine: Any) -> Counter[str]:
        """How many of the engine's fused layers read each type, and how many only convert between formats."""
        text = engine.create_engine_inspector().get_engine_information(self.api.LayerInformationFormat.JSON)
        counts = Counter[str]()
        for layer in json.loads(text or "{}").get("Layers", ()):
            if isinstance(layer, dict) and layer.get("Inputs"):  # an engine with no details lists bare names
                first = layer["Inputs"][0]
                description = first.get("Datatype") or first.get("Format/Datatype")  # the keys of releases 11 and 10
                words = str(description).upper().split()
                kind = next((_TYPE_NAMES[word] for word in words if word in _TYPE_NAMES), "other")
                counts["reformat" if layer.get("LayerType") == "Reformat" else kind] += 1
        return counts

    def recent_errors(self) -> str:
        """TensorRT's last few errors, each given once."""
        errors = self.logger.errors
        self.logger.errors = []
        return "; ".join(errors) or "it gave no reason"


def forbid_horizontal_fusion() -> None:
    """For this process, before it builds. The variable is undocumented; NVIDIA's TensorRT-Edge-LLM sets it too."""
    os.environ["__LUNOWUD"] = f"{os.environ.get('__LUNOWUD', '')} -peep:fc_h_fusion=off".strip()


def _logger(api: Any) -> Any:
    class Logger(api.ILogger):
        def __init__(self) -> None:
            api.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            log.debug("%s", message)
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                self.errors = [*self.errors[-2:], message]

    return Logger()


@cache
def _load(name: str) -> Library:
    try:
        api = import_module(name)
        library = Library(name, api, _logger(api))
    except Exception as error:  # a broken install fails in the loader, in many ways
        cure = install_advice() if name == STANDARD else f"Run: {install_command('rtx')}"
        if "libnvdla_compiler" in str(error):  # some JetPack 6 images leave it out
            cure = "Run: sudo apt install nvidia-l4t-dla-compiler"
        state = f"is installed but does not load ({error})" if find_spec(name) else "is not installed"
        raise GpuUnavailableError(f"{TITLES[name]} {state}. {cure}") from error
    if name == STANDARD and not (10, 3) <= library.release < (12, 0):
        raise GpuUnavailableError(f"{library} is not supported: detrt needs 10.3 to 11.x. {install_advice()}")
    return library


def load_library(name: str | None = None) -> Library:
    """By default standard TensorRT, or TensorRT-RTX if that alone is installed."""
    if name is None:
        has_only_rtx = find_spec(RTX) and not find_spec(STANDARD)
        name = RTX if has_only_rtx else STANDARD
    return _load(name)


def parse_target(text: str) -> int:
    """A compute capability that TensorRT-RTX can build for with no GPU, from text such as sm86."""
    digits = text.lower().removeprefix("sm").lstrip("_").replace(".", "")
    target = int(digits) if digits.isdecimal() else None
    if target in _JETSON_TARGETS or any(word in text.lower() for word in ("jetson", "orin", "thor")):
        raise DetrtError(
            f"{text} is a Jetson, and its engines can be built only on the Jetson itself. "
            "Copy the ONNX file there, and run detrt build without --target."
        )
    known = [name.lower() for name in load_library(RTX).api.ComputeCapability.__members__ if name[:2] == "SM"]
    if target is None or f"sm{target}" not in known:
        raise DetrtError(
            f"TensorRT-RTX cannot build for {text}. Choose one of {', '.join(known)}, "
            "or build on the GPU itself without --target."
        )
    return target
