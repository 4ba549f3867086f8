"""detrt inspect"""

import json
from typing import Any

from detrt.api.arguments import InspectArguments
from detrt.cli.command import Json, command
from detrt.cli.results import print_table, require_json, write_json
from detrt.inspection.results import AnchorCoverage, InspectResult, StageWork

_ITEMS_SHOWN = 8


@command
def inspect(arguments: InspectArguments, json_path: Json = None) -> None:
    """Describe a model, or show why it found or missed something."""
    from detrt.api.inspect import inspect

    require_json(json_path, [arguments.model, arguments.image, arguments.data])
    result = inspect(**vars(arguments))
    write_json(json_path, result)
    if not (arguments.image or arguments.data):
        _describe(result)
    if arguments.data:
        _print_anchors(result)
        _print_coverage(result["coverage"])
    for step, outcome in result.get("box", {}).items():
        print(f"{step}: {outcome}")
    for file in result.get("pictures", {}).values():
        print(f"Wrote {file}.")


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_brief(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        more = f", ... ({len(value)} in all)" if len(value) > _ITEMS_SHOWN else ""
        return f"[{', '.join(map(_brief, value[:_ITEMS_SHOWN]))}{more}]"
    return f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)


def _describe(result: InspectResult) -> None:
    for title, part in ("Manifest", result["manifest"]), ("Engine", result.get("engine")):
        if part:
            print(f"{title} of {result['model']}")
            for name, value in part.items():
                if name != "labels":  # they include the slots that are no classes
                    print(f"  {name:16} {_brief(value)}")
    classes = ", ".join(f"{name} ({index})" for index, name in result["classes"].items())
    print(f"Classes, with their ids: {classes}")
    if not (stages := result.get("stages")):
        return
    total = StageWork(
        stage="all",
        multiply_adds=sum(stage["multiply_adds"] for stage in stages),
        int8=sum(stage["int8"] for stage in stages),
    )
    rows = [["", "millions", "share", "in INT8"]]
    for stage in *stages, total:
        count = stage["multiply_adds"]
        shares = f"{count / total['multiply_adds']:.1%}", f"{stage['int8'] / count:.0%}"
        rows.append([stage["stage"], f"{count / 1e6:,.1f}", *shares])
    print("Multiply-adds per frame")
    print_table(rows)
    _print_anchors(result)
    if "engine" not in result:
        layers = "other weighted layers" if total["int8"] else "weighted layers"
        print(f"Precision: the {layers} are FP32 on the CPU, and by default FP16 in an engine. Boxes are always FP32.")
        print(f"Plugins in an engine: {', '.join(result['plugins']) or 'none'}")


def _print_anchors(result: InspectResult) -> None:
    for number, level in enumerate(result.get("anchors", ())):
        sides = ", ".join(f"{width:.0f}x{height:.0f}" for width, height in level["sides"])
        best = f"; best for {result['coverage']['best_level'][number]} boxes" if "coverage" in result else ""
        print(f"Anchors at stride {level['stride']}: {sides}{best}")


def _print_coverage(coverage: AnchorCoverage) -> None:
    rows = [["best anchor's IoU", "boxes", "median", "0.7 or more", "0.5 or more", "0.3 or more"]]
    for groups in coverage["by_class"], coverage["by_size"], {"all": coverage["all"]}:
        rows.append([""] * len(rows[0]))
        for name, group in groups.items():
            shares = (f"{share:.0%}" for share in (group["over_70"], group["over_50"], group["over_30"]))
            rows.append([name, str(group["boxes"]), f"{group['median_iou']:.2f}", *shares])
    print_table(rows)
    (small, _, large), (flat, _, tall) = coverage["sizes"], coverage["aspect_ratios"]
    print(
        f"On the canvas, nine boxes in ten are {small:.0f} to {large:.0f} px in size, "
        f"and nine in ten have a height over width of {flat:.2f} to {tall:.2f}."
    )
