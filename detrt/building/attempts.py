"""Builds and checks an engine with one set of settings after another, until one passes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from detrt.building.engine_check import Reference, confident, examine_engine
from detrt.core.child import in_child
from detrt.core.errors import EngineError
from detrt.core.files import atomic, sha256
from detrt.cuda.driver import CudaError
from detrt.engines import fallbacks
from detrt.engines.builder import BuildJob, build_plan
from detrt.engines.fallbacks import PRECISIONS, BuildSettings
from detrt.engines.library import TITLES, Library
from detrt.engines.plugins import PLUGINS
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.checks import CheckFailedError, conclude
from detrt.graph import half
from detrt.graph.lowering import operator_of
from detrt.graph.model import detection_nodes
from detrt.graph.plugin_free.roi_align import has_standard_form

log = logging.getLogger(__name__)

MAX_STORED_REFERENCES = 8


def settings_to_try(
    model: onnx.ModelProto, library: Library, precisions: Sequence[str], plugins: bool
) -> list[BuildSettings]:
    """For each precision, the fastest settings and then safer ones. Those that would change nothing are left out."""
    operators = list(map(operator_of, detection_nodes(model)))
    plugins = plugins and bool(operators) and library.has_plugins
    ladder: list[BuildSettings] = []
    for precision in precisions:
        matters = {
            fallbacks.PREFER_CONSTRAINTS: library.pins_layers(precision),
            fallbacks.NO_HORIZONTAL_FUSION: True,
            fallbacks.NO_PLUGINS: plugins and all(map(has_standard_form, operators)),
            fallbacks.FP32_TRANSFORMER: precision != "fp32" and half.has_transformer(model),
        }
        fastest = BuildSettings(precision, plugins, failed_precision=precisions[0] if ladder else None)
        ladder += fallbacks.with_safeguards(fastest, [name for name in matters if matters[name]])
    return ladder


class Attempts:
    """The builds of one engine. `blank` is its sidecar, but for what each build decides."""

    def __init__(self, model: Path, path: Path, blank: Sidecar, references: list[Reference], on_this_gpu: bool) -> None:
        self._model = model
        self._path = path
        self._blank = blank
        self._references = references
        self._on_this_gpu = on_this_gpu
        self._milliseconds: dict[BuildSettings, float] = {}  # of each engine that ran, right or wrong

    def first_to_pass(self, ladder: Sequence[BuildSettings]) -> tuple[BuildJob, Sidecar]:
        """Writes that engine and its sidecar. If none passes, nothing is written."""
        for settings in ladder[:-1]:
            try:
                return self._attempt(settings, ladder[0])
            except (EngineError, CudaError, CheckFailedError) as error:
                log.warning("The build at %s failed, so a safer one follows. %s", settings, error)
        try:
            return self._attempt(ladder[-1], ladder[0])
        except (EngineError, CudaError, CheckFailedError) as error:
            precision = ladder[-1].precision
            cure = "Try another TensorRT release, or run with --backend cpu."
            if PRECISIONS[precision].safer:
                cure = f"Leave out --precision {precision}, and a safer precision is tried."
            reason = str(error).rstrip(". ")
            raise type(error)(
                f"None of {len(ladder)} builds passed. The last, at {ladder[-1]}: {reason}. {cure}"
            ) from error

    def _attempt(self, settings: BuildSettings, fastest: BuildSettings) -> tuple[BuildJob, Sidecar]:
        blank = self._blank
        how = " with plugins" if settings.plugins else ""
        library = f"{TITLES[blank.library]} {blank.version}"
        log.info("Building at %s for sm_%d on %s%s.", settings, blank.capability, library, how)
        with atomic(self._path) as draft:
            target = None if self._on_this_gpu else blank.capability
            job = BuildJob(str(self._model), str(draft), blank.library, settings, target)
            in_child("The build", build_plan, job)
            sidecar = replace(
                blank,
                precision=settings.precision,
                sha256=sha256(draft),
                plugins=PLUGINS if settings.plugins else {},
                safeguards=list(settings.safeguards),
                failed_precision=settings.failed_precision,
            )
            sidecar = self._check(draft, sidecar, settings) if self._on_this_gpu else self._defer_check(sidecar)
            sidecar.save(self._path)
        if settings != fastest:
            self._report_cost(settings, fastest)
        return job, sidecar

    def _check(self, plan: Path, sidecar: Sidecar, settings: BuildSettings) -> Sidecar:
        findings = examine_engine(plan, sidecar, self._references)
        self._milliseconds[settings] = findings.milliseconds
        return replace(sidecar, checked=conclude(findings.agreements, "The new engine", "It was not kept."))

    def _defer_check(self, sidecar: Sidecar) -> Sidecar:
        kept = self._references[:MAX_STORED_REFERENCES]
        log.info("The engine is unchecked until its first load; its sidecar holds %d image(s) for that.", len(kept))
        if not confident(kept[0]):
            log.warning("The model finds nothing in them, so that check cannot pass. Build with --check IMAGES.")
        return replace(sidecar, references=kept)

    def _report_cost(self, settings: BuildSettings, fastest: BuildSettings) -> None:
        timing = ""
        if settings in self._milliseconds:
            timing = f" A frame took {self._milliseconds[settings]:.1f} ms"
            timing += (
                f", against {self._milliseconds[fastest]:.1f} ms at {fastest}."
                if fastest in self._milliseconds
                else "."
            )
        log.warning("The engine that was kept is %s. The cost: %s.%s", settings, "; ".join(settings.costs), timing)
