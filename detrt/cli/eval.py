"""detrt eval"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from detrt.api.arguments import EvaluateArguments
from detrt.cli.command import Json, command
from detrt.cli.results import print_table, require_json, write_json
from detrt.core.options import as_list
from detrt.evaluation.results import EvaluateResult

_AP_TITLES = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "small",
    "ap_medium": "medium",
    "ap_large": "large",
}
_TRACK_TITLES = {"ap": "AP", "ap50": "AP50", "hota": "HOTA", "deta": "DetA", "assa": "AssA"}
_PQ_SUFFIXES = {"all": "", "things": "_things", "stuff": "_stuff"}


@command
def evaluate(arguments: EvaluateArguments, json_path: Json = None) -> None:
    """Measure COCO AP, PQ or a video's HOTA, or compare two models."""
    from detrt.api.evaluate import evaluate
    from detrt.api.evaluate_tracks import is_of_tracks
    from detrt.datasets.coco import is_labelled

    require_json(json_path, [arguments.model, arguments.against, arguments.video, *as_list(arguments.data)])
    draws_worst = not (is_of_tracks(arguments) or is_labelled(arguments.data))
    if draws_worst and arguments.worst is None:
        arguments = replace(arguments, worst="worst-frames")
    result = evaluate(**vars(arguments))
    write_json(json_path, result)
    if "video" in result:
        _print_tracks(result)
    else:
        _print(result)


def _print_tracks(result: Mapping[str, Any]) -> None:
    classes = ", ".join(result["tracked_classes"] or ["all classes"])
    reference = result["labels"] or "the every-frame run"
    print(f"{result['model']} on {result['video']}, tracking {classes}, against {reference}")
    print_table([_row(title, [result[key]]) for key, title in _TRACK_TITLES.items()])
    detected = round(result["detected_share"] * result["images"])
    print(f"Detected {detected} of {result['images']} frames ({result['detected_share']:.1%}).")
    if result["hota"] is None:
        print("The every-frame run found nothing to compare with.")


def _print(result: EvaluateResult) -> None:
    models = [result, result["against"]] if "against" in result else [result]
    print(f"{' against '.join(each['model'] for each in models)}, on {result['images']} images")
    if "ap" in result:
        _print_ap(models)
    for each in models:
        if "pq" in each:
            _print_pq(each)
    if "difference" in result:
        print(f"Difference: {result['difference']['text']}")
    if "agreement" in result:
        print(f"Agreement: {result['agreement']['text']}")
    for frame in result.get("worst", []):
        print(f"  {frame['picture']}: {frame['frame']}")


def _row(title: str, values: Iterable[float | None]) -> list[str]:
    return [title, *("-" if value is None else f"{value:.2f}" for value in values)]


def _print_ap(models: Sequence[Mapping[str, Any]]) -> None:
    heading = ["", *(each["model"] for each in models)]
    by_class = [_row(name, (each["classes"].get(name) for each in models)) for name in models[0]["classes"]]
    blank = [""] * len(heading)
    overall = [_row(title, (each[key] for each in models)) for key, title in _AP_TITLES.items()]
    print_table([heading, *by_class, blank, *overall])


def _print_pq(model: Mapping[str, Any]) -> None:
    heading = [model["model"], "PQ", "SQ", "RQ"]
    blank = [""] * len(heading)
    rows = [_row(kind, (model[name + suffix] for name in ("pq", "sq", "rq"))) for kind, suffix in _PQ_SUFFIXES.items()]
    print_table([blank, heading, *rows])
