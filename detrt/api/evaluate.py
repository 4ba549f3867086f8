"""`evaluate`: scores a model against labels, against another model, or both; or its tracks in a video."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from detrt.api.arguments import EvaluateArguments
from detrt.api.evaluate_tracks import evaluate_tracks, is_of_tracks
from detrt.api.models.backends import Model, require_named, require_runnable
from detrt.api.verb import verb
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.core.options import as_list
from detrt.datasets.coco import Dataset, is_labelled, load_if_labelled
from detrt.datasets.options import SamplingOptions
from detrt.datasets.sampling import sampled
from detrt.evaluation.comparison import agreement_of, paired_by_class_name
from detrt.evaluation.model_pass import ModelPass, run_pass
from detrt.evaluation.pictures import draw_worst, require_folder
from detrt.evaluation.precision import Scored, difference
from detrt.evaluation.results import DifferenceResult, EvaluateResult, ModelAccuracy, WorstFrame


@verb(EvaluateArguments)
def evaluate(arguments: EvaluateArguments) -> EvaluateResult:
    """Measures COCO AP, PQ or HOTA, or compares two models. Returns what `detrt eval --json` writes.

    Example:
        print(evaluate("model.onnx", "instances.json")["ap"])
        print(evaluate("model.onnx", "gt.txt", video="clip.mp4", every="auto")["hota"])
    """
    if not (arguments.video or as_list(arguments.data)):
        raise DetrtError("There is nothing to score on. Add --data instances.json, or --video for tracks.")
    if is_of_tracks(arguments):
        return evaluate_tracks(arguments)
    models = [arguments.model, arguments.against] if arguments.against else [arguments.model]
    require_named(models, arguments.size)
    _require_consistent(arguments)
    dataset = load_if_labelled(arguments.data, arguments.images)

    with ExitStack() as stack:
        if dataset:
            paths = list(dataset.images.values())
            frame_names = [str(path) for path in paths]
        else:
            sources = stack.enter_context(sampled(as_list(arguments.data), arguments.frames, arguments.duration))
            paths = [sample.path for source in sources for sample in source]
            frame_names = [sample.name for source in sources for sample in source]
        if arguments.worst:
            require_folder(Path(arguments.worst), paths)

        passes = []
        for model in models:
            with closing(Model(model, arguments.backend, canvas=arguments.size)) as opened:
                passes.append(run_pass(str(model), opened, paths, dataset, keep_masks=bool(arguments.against)))

        result = EvaluateResult(model=str(arguments.model), images=len(paths))
        if arguments.against:
            result["against"] = ModelAccuracy(model=str(arguments.against))
        if dataset:
            _add_accuracy(result, dataset, passes)
        if arguments.against:
            ours, other = passes
            pairs = paired_by_class_name(other.found, ours.found)
            result["agreement"] = agreement_of(pairs)
            if arguments.worst:
                ours_first = [(candidate, reference) for reference, candidate in pairs]
                drawn = draw_worst(Path(arguments.worst), paths, ours_first, (ours.name, other.name))
                result["worst"] = [WorstFrame(frame=frame_names[i], picture=str(file)) for i, file in drawn.items()]
    return result


def _require_consistent(arguments: EvaluateArguments) -> None:
    """Refuses what it can before a model has had its pass, or a camera has been watched."""
    labelled = is_labelled(arguments.data)
    if arguments.conf is not None or arguments.classes is not None or not arguments.look_ahead:
        raise DetrtError("--conf, --classes and --no-look-ahead are for tracks. Leave them out, or add --video.")
    if arguments.against:
        if not require_runnable(arguments.against):
            require_file(Path(arguments.against))
    elif not labelled:
        raise DetrtError(
            "AP needs labels: --data instances.json. To compare with another model, add --against OTHER. "
            "To see what skipping a video's frames costs, add --every auto."
        )
    elif arguments.worst:
        raise DetrtError("--worst draws where two models differ. To compare with another model, add --against OTHER.")
    if labelled and arguments.given(SamplingOptions):
        raise DetrtError("A COCO file is scored whole. Leave out --frames and --duration.")
    if arguments.worst:
        require_folder(Path(arguments.worst), [])


def _add_accuracy(result: EvaluateResult, dataset: Dataset, passes: Sequence[ModelPass]) -> None:
    """Adds the AP of one model, or of two and their difference. Only the classes that both know count."""
    ours = passes[0]
    other = passes[-1]
    shared = set(ours.categories.values()) & set(other.categories.values())
    if not shared:
        raise DetrtError(f"{ours.name} and {other.name} have no class of {dataset.path} in common.")
    scored = Scored(dataset, ours.categories_among(shared), ours.found)
    ours.add_figures(result, scored)
    result["left_out"] = dataset.left_out(ours.categories_among(shared))
    if other is not ours:
        other_scored = Scored(dataset, other.categories_among(shared), other.found)
        other.add_figures(result["against"], other_scored)
        change = difference(scored, other_scored)
        result["difference"] = DifferenceResult(ap=change.ap, low=change.low, high=change.high, text=str(change))
