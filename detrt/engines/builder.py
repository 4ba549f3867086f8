"""Builds a plan in this process. The build workflow calls it in a child."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from detrt.core.errors import EngineError
from detrt.core.precisions import PRECISIONS
from detrt.core.progress import Pace
from detrt.cuda.launchers import kernels_for
from detrt.cuda.machine import open_driver, usable_memory
from detrt.engines import plugins
from detrt.engines.compiled_cache import CompiledCache
from detrt.engines.fallbacks import FP32_TRANSFORMER, NO_HORIZONTAL_FUSION, BuildSettings
from detrt.engines.library import Library, forbid_horizontal_fusion, load_library
from detrt.engines.pinning import pin_outside_trunk
from detrt.engines.plugin_nodes import to_plugins
from detrt.graph import half, lowering
from detrt.graph import qdq as int8
from detrt.graph.integrity import blaming
from detrt.graph.model import load_model
from detrt.graph.plugin_free.roi_align import MAX_GATHERED, MAX_GATHERED_IF_FUSED
from detrt.graph.streamlining import streamline

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 3
_MEGABYTE = 1 << 20


@dataclass(frozen=True)
class BuildJob:
    model: str
    plan: str
    library: str
    settings: BuildSettings
    target: int | None  # a compute capability, to build with no GPU


def prepare(model: onnx.ModelProto, library: Library, settings: BuildSettings) -> onnx.ModelProto:
    """The graph that TensorRT is given. `model` is changed."""
    precision = PRECISIONS[settings.precision]
    if not precision.quantised:
        int8.remove_qdq(model)
    model = streamline(model)
    if precision.half:
        half.mark_trunk(model, FP32_TRANSFORMER in settings.safeguards)
        if library.strongly_typed(settings.precision):
            half.convert_trunk(model)
    if not settings.plugins:
        return lowering.to_standard_operators(model, MAX_GATHERED_IF_FUSED if library.fuses_gathers else MAX_GATHERED)
    to_plugins(model)
    return model


def _progress_monitor(trt: Any) -> Any:
    class BuildProgress(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}
            self.pace = Pace(_SECONDS_BETWEEN_REPORTS)

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            if self.pace.due():
                log.info("  %3.0f s  %s %d/%s", self.pace.elapsed, phase, step + 1, self.steps.get(phase, "?"))
            return True

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return BuildProgress()


def _attach_timings(config: Any, stored: bytes) -> Any:
    timings = config.create_timing_cache(stored)
    if timings is None or not config.set_timing_cache(timings, False):  # from another driver: start afresh
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    return timings


def build_plan(job: BuildJob) -> None:
    """Parses the prepared graph, and writes the plan that TensorRT builds from it."""
    settings = job.settings
    if NO_HORIZONTAL_FUSION in settings.safeguards:
        forbid_horizontal_fusion()
    library = load_library(job.library)
    trt = library.api
    driver = None if job.target else open_driver()
    model = Path(job.model)
    with blaming(model):
        graph = prepare(load_model(model)[0], library, settings)
    trunk_tensors = half.trunk_tensors(graph)
    serialised = graph.SerializeToString()
    del graph

    with driver.current() if driver else nullcontext():
        if driver:
            kernels = kernels_for(driver)  # running the engine will need them, so fail now if they cannot load
            if settings.plugins:
                plugins.register(trt, kernels)
        builder = library.start(trt.Builder)
        network = library.create_network(builder, settings.precision)
        parser = trt.OnnxParser(network, library.logger)  # owns the weights until the build ends
        if not parser.parse(serialised):
            reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise EngineError(f"{library} cannot parse {job.model}: {reasons}")
        if library.pins_layers(settings.precision):
            pin_outside_trunk(trt, network, trunk_tensors)

        config = builder.create_builder_config()
        library.configure(config, settings, job.target)
        config.progress_monitor = _progress_monitor(trt)
        timings = None
        if driver:
            # Half is left for the weights and activations; on a Jetson, for the system too.
            workspace_megabytes = usable_memory(driver) // 2 // _MEGABYTE
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_megabytes * _MEGABYTE)
            if library.times_kernels:
                # It holds compiled code too, so a safer build must not share the one of a build that failed.
                cache = CompiledCache("timing", str(library), driver.device, settings.safeguards)
                timings = _attach_timings(config, cache.read())

        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise EngineError(f"{library} cannot build {job.model}: {library.recent_errors()}")
        Path(job.plan).write_bytes(plan)
        if timings is not None:
            cache.write(timings.serialize())
