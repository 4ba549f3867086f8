"""Builds and checks an engine with one set of settings after another, until one passes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx

from detrt.building.engine_check import Reference, count_confident, examine_engine, make_references
from detrt.core.child import in_child
from detrt.core.errors import EngineError
from detrt.core.files import atomic, sha256
from detrt.core.manifest import Manifest
from detrt.core.precisions import PRECISIONS
from detrt.cuda.driver import CudaError
from detrt.engines import fallbacks
from detrt.engines.builder import BuildJob, build_plan
from detrt.engines.fallbacks import BuildSettings
from detrt.engines.library import Library
from detrt.engines.plugins import PLUGINS
from detrt.engines.rebuilding import BuildRequest
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.checks import CheckFailedError, conclude
from detrt.graph import half
from detrt.graph.lowering import operator_of
from detrt.graph.model import detection_nodes
from detrt.graph.plugin_free.roi_align import has_standard_form

log = logging.getLogger(__name__)

MAX_STORED_REFERENCES = 8

_FAILURES = (EngineError, CudaError, CheckFailedError)  # those that other settings may avoid


def settings_to_try(
    model: onnx.ModelProto, library: Library, precisions: Sequence[str], plugins: bool
) -> list[BuildSettings]:
    """For each precision, the fastest settings and then safer ones. Those that would change nothing are left out."""
    operators = list(map(operator_of, detection_nodes(model)))
    plugins = plugins and bool(operators) and library.has_plugins
    in_order: list[BuildSettings] = []
    for precision in precisions:
        matters = {
            fallbacks.PREFER_CONSTRAINTS: library.pins_layers(precision),
            fallbacks.NO_HORIZONTAL_FUSION: True,
            fallbacks.NO_PLUGINS: plugins and all(map(has_standard_form, operators)),
            fallbacks.FP32_TRANSFORMER: PRECISIONS[precision].half and half.has_transformer(model),
        }
        fastest = BuildSettings(precision, plugins, failed_precision=precisions[0] if in_order else None)
        in_order += fallbacks.with_safeguards(fastest, [name for name in matters if matters[name]])
    return in_order


@dataclass
class ModelToBuild:
    """An ONNX file, and the images on which its engines are checked."""

    path: Path
    manifest: Manifest
    images: Sequence[Path]

    @cached_property
    def references(self) -> list[Reference]:
        return make_references(self.path, self.images)


@dataclass(frozen=True)
class Destination:
    """The engine to write, and what it is for."""

    path: Path
    library: Library
    capability: int
    is_this_gpu: bool  # else the engine cannot be checked until its first load
    request: BuildRequest


@dataclass(frozen=True)
class BuiltEngine:
    job: BuildJob
    sidecar: Sidecar


class Attempts:
    """The builds of one engine. Its INT8 builds are of the `calibrated` model, if there is one beside `model`."""

    def __init__(self, destination: Destination, model: ModelToBuild, calibrated: ModelToBuild | None) -> None:
        self._destination = destination
        self._model = model
        self._calibrated = calibrated or model
        self._milliseconds: dict[BuildSettings, float] = {}  # of each engine that ran, right or wrong

    def first_to_pass(self, in_order: Sequence[BuildSettings]) -> BuiltEngine:
        """Writes that engine and its sidecar. If none passes, nothing is written."""
        fastest = in_order[0]
        *others, safest = in_order
        for settings in others:
            try:
                return self._attempt(settings, fastest)
            except _FAILURES as error:
                log.warning("The build at %s failed, so a safer one follows. %s", settings, error)
        try:
            return self._attempt(safest, fastest)
        except _FAILURES as error:
            cure = "Try another TensorRT release, or run the model on the CPU."
            if PRECISIONS[safest.precision].safer:
                cure = f"Leave out --precision {safest.precision}, and a safer precision is tried."
            reason = str(error).rstrip(". ")
            message = f"None of {len(in_order)} builds passed. The last, at {safest}: {reason}. {cure}"
            raise type(error)(message) from error

    def _attempt(self, settings: BuildSettings, fastest: BuildSettings) -> BuiltEngine:
        destination = self._destination
        model = self._calibrated if PRECISIONS[settings.precision].quantised else self._model
        references = model.references  # first, since a damaged model shows here in seconds
        how = " with plugins" if settings.plugins else ""
        log.info("Building at %s for sm_%d on %s%s.", settings, destination.capability, destination.library, how)
        with atomic(destination.path) as draft:
            target = None if destination.is_this_gpu else destination.capability
            job = BuildJob(str(model.path), str(draft), destination.library.name, settings, target)
            in_child("The build", build_plan, job)
            sidecar = self._sidecar(draft, model, settings)
            if destination.is_this_gpu:
                findings = examine_engine(draft, sidecar, references)
                self._milliseconds[settings] = findings.milliseconds
                checked = conclude(findings.agreements, "The new engine", "It was not kept.")
                sidecar = replace(sidecar, checked=checked)
            else:
                sidecar = _with_deferred_check(sidecar, references)
            sidecar.save(destination.path)
        if settings != fastest:
            self._report_cost(model, settings, fastest)
        return BuiltEngine(job, sidecar)

    def _sidecar(self, plan: Path, model: ModelToBuild, settings: BuildSettings) -> Sidecar:
        return Sidecar(
            manifest=model.manifest,
            model=self._model.path.name,
            precision=settings.precision,
            library=self._destination.library.name,
            version=self._destination.library.version,
            capability=self._destination.capability,
            sha256=sha256(plan),
            plugins=PLUGINS if settings.plugins else {},
            checked=False,
            safeguards=list(settings.safeguards),
            failed_precision=settings.failed_precision,
            request=self._destination.request,
        )

    def _report_cost(self, model: ModelToBuild, settings: BuildSettings, fastest: BuildSettings) -> None:
        costs = settings.costs
        if model.manifest.quantization and not PRECISIONS[settings.precision].quantised:
            costs.append("the weights keep INT8's rounding, which an engine of the original model would not")
        message = f"The engine that was kept is {settings}. The cost: {'; '.join(costs)}."
        if settings in self._milliseconds:
            message += f" A frame took {self._milliseconds[settings]:.1f} ms."
        if fastest in self._milliseconds:
            message += f" At {fastest} it took {self._milliseconds[fastest]:.1f} ms."
        log.warning("%s", message)


def _with_deferred_check(sidecar: Sidecar, references: list[Reference]) -> Sidecar:
    kept = references[:MAX_STORED_REFERENCES]
    log.info("The engine is unchecked until its first load; its sidecar holds %d image(s) for that.", len(kept))
    if not count_confident(kept[0]):
        log.warning("The model finds nothing in them, so that check cannot pass. Build with --check IMAGES.")
    return replace(sidecar, references=kept)
