"""The model that tuning starts from, and its variants as `detrt export` would trace them."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from detrt.api.export import export_onnx
from detrt.api.given_model import GivenModel
from detrt.api.models.backends import is_engine
from detrt.calibration.network import Network
from detrt.core.canvas import Size, round_canvas
from detrt.core.errors import DetrtError
from detrt.core.options import flag
from detrt.datasets.coco import Dataset
from detrt.datasets.labels import named_by_data
from detrt.evaluation.checks import quietly
from detrt.families.identify import family_named
from detrt.families.loading import load_detector
from detrt.families.names import classify
from detrt.graph.integrity import blaming, sealed
from detrt.graph.model import load_model, with_manifest
from detrt.tuning.levers import Ladders, Levers, head_ladders, in_order, scaled_canvas, trunk_ladders
from detrt.tuning.pyramid import pyramid_of

log = logging.getLogger(__name__)

_NOT_FOR_LOADING = ("labels", "size", "like", "batch")


class Origin:
    """The original as an ONNX file at `path`. It is exported into `folder`, unless it is `exported` already."""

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
        self._model = model
        self._settings = {name: value for name, value in options.items() if name not in _NOT_FOR_LOADING}
        kind, _ = classify(model)
        self.exported = kind == "ready"
        self.path = Path(model) if self.exported else folder / "original.onnx"
        self.found: dict[str, Any] = {}  # the settings that the labelled images showed to be better
        if not self.exported:
            self._export(options, check, labelled)
            if data:
                self._name_classes_after(data)
        elif is_engine(self.path):
            raise DetrtError(f"{model} is a TensorRT engine. Give the checkpoint or the name that it came from.")
        elif options:
            raise DetrtError(f"{model} is exported already, so it takes no {flag(min(options))}.")

        graph, self.manifest = load_model(self.path)
        if self.manifest.quantization:
            raise DetrtError(f"{model} is calibrated already. Give the model that it came from.")
        if self.manifest.panoptic:
            raise DetrtError(f"{self.manifest.source} is panoptic, and tune judges only boxes. Use detrt calibrate.")
        with blaming(self.path):
            self._pyramid_channels = max((bundle.channels for bundle in pyramid_of(Network(graph))), default=0)
        if self.exported:
            log.warning("%s has its input size and its heads settled. Give its checkpoint to tune those too.", model)

    def _export(self, options: dict[str, Any], check: Sequence[Path], labelled: Dataset | None) -> None:
        if labelled:
            self.found = self._find_preprocessing(options, labelled)
            self._settings |= self.found
        with quietly("detrt.export.settings") if labelled else nullcontext():  # which would ask for --data
            export_onnx(self._model, self.path, check=check, **options | self.found)

    def _find_preprocessing(self, options: dict[str, Any], labelled: Dataset) -> dict[str, Any]:
        with quietly():  # the export says all this
            given = GivenModel(self._model, self._settings | {"labels": options.get("labels")}, labelled)
            categories = labelled.category_ids(given.loaded.labels)
        canvas = round_canvas(options["size"]) if options.get("size") else None
        return given.fit_preprocessing(labelled, categories, canvas)

    def _name_classes_after(self, data: Path) -> None:
        graph, manifest = load_model(self.path)
        labels = tuple(named_by_data(manifest.labels, data, family_named(manifest.family).has_background))
        if labels != manifest.labels:
            self.path.write_bytes(sealed(with_manifest(graph, replace(manifest, labels=labels))))
            log.info("Named the classes after %s.", data)

    def ladders(self) -> tuple[Ladders, Ladders]:
        """The levers that this model has, for its heads and for its trunk."""
        manifest = self.manifest
        own: Ladders = {}
        short_side = None
        if not self.exported:
            with quietly():
                loaded = load_detector(self._model, **self._settings)
            own = loaded.ladders(manifest.levers)
            if not manifest.resize.stretch or (loaded.takes_any_stretch and "stretch" not in self._settings):
                short_side = manifest.resize.short_side
        return head_ladders(own, self._pyramid_channels), trunk_ladders(short_side, manifest.canvas)

    def canvas(self, levers: Levers) -> Size:
        if "short_side" not in levers:
            return self.manifest.canvas
        return scaled_canvas(self.manifest.canvas, levers["short_side"] / self.manifest.resize.short_side)

    def trace(self, levers: Levers) -> onnx.ModelProto:
        """The variant with these levers, none of which needs frames."""
        if not levers:
            return load_model(self.path)[0]
        from detrt.export.trace import trace  # late: an exported model is tuned without PyTorch

        original = self.manifest
        settings = {**self._settings, **levers}
        if "short_side" in levers:
            settings["long_side"] = original.resize.with_short_side(int(levers["short_side"])).long_side
        with quietly():
            graph, traced = trace(load_detector(self._model, **settings), self.canvas(levers), original.batch)
        manifest = replace(
            original,
            canvas=traced.canvas,
            resize=traced.resize,
            max_detections=traced.max_detections,
            levers=in_order({**original.levers, **levers}),
        )
        return with_manifest(graph, manifest)
