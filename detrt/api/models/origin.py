"""The model that tuning starts from, and its variants as `detrt export` would trace them."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from detrt.api.export import export_onnx, load_family, name_classes, trace_family
from detrt.api.models.backends import is_engine
from detrt.calibration.network import Network
from detrt.core.canvas import Size, round_canvas
from detrt.core.errors import DetrtError
from detrt.datasets.coco import Dataset
from detrt.datasets.labels import given_labels, named_by_data
from detrt.evaluation.checks import quietly
from detrt.export.preprocessing import find_preprocessing
from detrt.families.names import classify
from detrt.graph.integrity import blaming, sealed
from detrt.graph.model import load_model, with_manifest
from detrt.tuning.levers import Ladders, Levers, head_ladders, in_order, scaled_canvas, trunk_ladders
from detrt.tuning.pyramid import pyramid_of

log = logging.getLogger(__name__)

_NOT_FOR_LOADING = ("labels", "size", "like", "batch")


class Origin:
    def __init__(
        self,
        model: Any,
        options: dict[str, Any],
        folder: Path,
        check: Sequence[Path],
        data: Path | None,
        labelled: Dataset | None = None,
    ) -> None:
        """`options` are those of `export_onnx`. A COCO file, `data`, names the classes if nothing else does.

        `labelled` is the part of it on which the preprocessing may be chosen.
        """
        self._model, self._options = model, {k: v for k, v in options.items() if k not in _NOT_FOR_LOADING}
        self.exported = classify(model)[0] == "ready"
        self.path = Path(model) if self.exported else folder / "original.onnx"
        self.found: dict[str, Any] = {}  # the settings that the labelled images showed to be better
        if not self.exported:
            if labelled:
                self.found = self._find_preprocessing(options, labelled)
                self._options |= self.found
            with quietly("detrt.export.settings") if labelled else nullcontext():  # which would ask for --data
                exported = export_onnx(model, self.path, check=check, **options | self.found)
            if data and (labels := named_by_data(exported.labels, data, exported.family != "detr")) != exported.labels:
                named = with_manifest(load_model(self.path)[0], replace(exported, labels=tuple(labels)))
                self.path.write_bytes(sealed(named))
                log.info("Named the classes after %s.", data)
        elif is_engine(self.path):
            raise DetrtError(f"{model} is a TensorRT engine. Give the checkpoint or the name that it came from.")
        elif options:
            raise DetrtError(f"{model} is exported already, so it takes no --{min(options).replace('_', '-')}.")
        graph, self.manifest = load_model(self.path)
        if self.manifest.quantization:
            raise DetrtError(f"{model} is calibrated already. Give the model that it came from.")
        if self.manifest.panoptic:
            raise DetrtError(f"{self.manifest.source} is panoptic, and tune judges only boxes. Use detrt calibrate.")
        with blaming(self.path):
            self._pyramid = max((bundle.channels for bundle in pyramid_of(Network(graph))), default=0)
        if self.exported:
            log.warning("%s has its input size and its heads settled. Give its checkpoint to tune those too.", model)

    def _find_preprocessing(self, options: dict[str, Any], labelled: Dataset) -> dict[str, Any]:
        with quietly():  # the export says all this
            family = load_family(self._model, **self._options)
            name_classes(family, given_labels(options.get("labels")), labelled.path)
            categories = labelled.category_ids(family.labels)
        canvas = round_canvas(options["size"]) if options.get("size") else None
        load = partial(load_family, self._model)
        return find_preprocessing(family, load, self._options, labelled, categories, canvas)

    def ladders(self) -> tuple[Ladders, Ladders]:
        """The levers that this model has, for its heads and for its trunk."""
        manifest = self.manifest
        with quietly():
            structure = {} if self.exported else load_family(self._model, **self._options).structure
        short_side = None if self.exported or manifest.resize.stretch else manifest.resize.short_side
        return head_ladders(structure, self._pyramid, manifest.levers), trunk_ladders(short_side, manifest.canvas)

    def canvas(self, levers: Levers) -> Size:
        if "short_side" not in levers:
            return self.manifest.canvas
        return scaled_canvas(self.manifest.canvas, levers["short_side"] / self.manifest.resize.short_side)

    def trace(self, levers: Levers) -> onnx.ModelProto:
        if not levers:
            return load_model(self.path)[0]
        original, settings = self.manifest, {**self._options, **levers}
        if "short_side" in levers:
            settings["long_side"] = original.resize.with_short_side(int(levers["short_side"])).long_side
        with quietly():
            graph, traced = trace_family(load_family(self._model, **settings), self.canvas(levers), original.batch)
        changes = {name: getattr(traced, name) for name in ("canvas", "resize", "max_detections")}
        return with_manifest(graph, replace(original, **changes, levers=in_order({**original.levers, **levers})))
