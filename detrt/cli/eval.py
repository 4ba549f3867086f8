"""detrt eval"""

from dataclasses import replace
from typing import Any

from detrt.api.arguments import EvaluateArguments
from detrt.cli.command import Json, command
from detrt.cli.results import print_table, require_json, write_json
from detrt.core.options import as_list

_TITLES = {"ap": "AP", "ap50": "AP50", "ap75": "AP75", "ap_small": "small", "ap_medium": "medium", "ap_large": "large"}


@command
def evaluate(arguments: EvaluateArguments, json_path: Json = None) -> None:
    """Measure COCO AP or PQ, or compare two models."""
    from detrt.api.evaluate import evaluate, is_labelled

    require_json(json_path, [arguments.model, arguments.against, *as_list(arguments.data)])
    if arguments.worst is None and not is_labelled(arguments.data):
        arguments = replace(arguments, worst="worst-frames")
    result = evaluate(**vars(arguments))
    write_json(json_path, result)
    _print(result)


def _cells(rows: list[tuple[str, list[float | None]]]) -> list[list[str]]:
    return [[title, *("-" if value is None else f"{value:.2f}" for value in values)] for title, values in rows]


def _print(result: dict[str, Any]) -> None:
    sides = [result, result["against"]] if "against" in result else [result]
    print(f"{' against '.join(side['model'] for side in sides)}, on {result['images']} images")
    if "ap" in result:
        rows = [(name, [side["classes"].get(name) for side in sides]) for name in result["classes"]]
        rows += [(title, [side[key] for side in sides]) for key, title in _TITLES.items()]
        cells = _cells(rows)
        heading = ["", *(side["model"] for side in sides)]
        print_table([heading, *cells[: -len(_TITLES)], [""] * len(heading), *cells[-len(_TITLES) :]])
    for side in sides:
        if "pq" in side:
            kinds = {"all": "", "things": "_things", "stuff": "_stuff"}
            rows = [(kind, [side[name + suffix] for name in ("pq", "sq", "rq")]) for kind, suffix in kinds.items()]
            print_table([["", "", "", ""], [side["model"], "PQ", "SQ", "RQ"], *_cells(rows)])
    if "difference" in result:
        print(f"Difference: {result['difference']['text']}")
    if "agreement" in result:
        print(f"Agreement: {result['agreement']['text']}")
    for frame in result.get("worst", ()):
        print(f"  {frame['picture']}: {frame['frame']}")
