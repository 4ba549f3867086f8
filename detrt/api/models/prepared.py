"""Models exported by name and engines built on first use, kept for the next run."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from detrt.core.cache import cached
from detrt.core.canvas import ResizeRule, Size
from detrt.core.child import in_child
from detrt.core.errors import DetrtError, EngineError, needs_extra
from detrt.core.files import sha256
from detrt.families.identify import family_of_model_type
from detrt.families.names import TORCHVISION

log = logging.getLogger(__name__)


def _export(name: str, path: Path, canvas: Size) -> None:
    from detrt.api.export import export_onnx

    export_onnx(name, path, size=canvas)


def _hub_facts(name: str) -> dict[str, Any]:
    with needs_extra("export", f"Running {name} by name"):
        from detrt.export import hub
    revision = hub.revision(name)
    settings = hub.read_configuration(name, refresh=False)
    family = family_of_model_type(settings.get("model_type", ""))
    if not settings["resize_rule"] and family and not family.has_standard_size:
        raise DetrtError(f"{name} does not say its size of frame. Export it first: detrt export {name} -o FILE")
    rule = settings["resize_rule"] or hub.STANDARD_RESIZE
    configuration = hub.fetch(name, "config.json", refresh=False)
    assert configuration
    head = configuration.parents[2] / "refs" / "main"  # the file in which the Hub's client keeps the revision
    return {"revision": revision, "rule": asdict(rule), "head": str(head)}


def _hub_model(name: str) -> tuple[ResizeRule, str]:
    """Its resize rule, and the revision that this machine has. They are cached: the Hub's client is slow to load."""
    key = name, os.environ.get("HF_HOME"), os.environ.get("HF_HUB_CACHE")

    def note(path: Path) -> None:
        path.write_text(json.dumps(_hub_facts(name)))

    facts = json.loads(cached("hub.json", key, note).read_bytes())
    head = Path(facts["head"])
    if head.is_file() and (revision := head.read_text()) != facts["revision"]:  # a newer one has been fetched
        facts = json.loads(cached("hub.json", (key, revision), note).read_bytes())
    return ResizeRule.from_dict(facts["rule"]), facts["revision"]


def named_model(name: str) -> tuple[ResizeRule, Callable[[Size], Path]]:
    """A named model's resize rule, and a function from a canvas to its ONNX file. A hit imports no PyTorch."""
    rule, revision = (TORCHVISION[name].resize, "DEFAULT") if name in TORCHVISION else _hub_model(name)

    def onnx_file(canvas: Size) -> Path:
        def make(path: Path) -> None:
            log.info("Preparing %s for its first use at this size.", name)
            in_child("The export", _export, name, path, canvas)  # so that PyTorch's memory goes when it is done

        key = name, revision, canvas
        return cached(f"{name.rpartition('/')[2]}-{canvas[0]}x{canvas[1]}.onnx", key, make)

    return rule, onnx_file


def engine_for(model: Path, precision: str | None = None) -> Path:
    """With no `precision`, the first engine that passes its check, whatever its precision."""
    from detrt.cuda.machine import open_driver
    from detrt.engines.library import load_library
    from detrt.engines.sidecar import Sidecar

    def make(path: Path) -> None:
        from detrt.api.build import build_engine

        log.info("Building an engine for %s. This takes minutes, once.", model)
        build_engine(model, path, precision=precision, report=False)

    # FP16 and INT8 are each the default for the models that can have them, so they share its entry.
    key = sha256(model), precision == "fp32", str(load_library()), open_driver().device
    engine = cached(f"{model.stem.lstrip('.')}.engine", key, make)
    if precision and (built := Sidecar.load(engine).precision) != precision:
        raise EngineError(
            f"No {precision.upper()} engine for {model} passed on this GPU. Leave out --precision to run the "
            f"{built.upper()} one that did, or delete {engine.parent} to try again."
        )
    return engine
