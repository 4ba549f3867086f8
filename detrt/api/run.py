"""`detrt run`: sources, through a detector, to outputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from detrt.api.arguments import CONF_FOR_SCORING, DetectorOptions, RunArguments
from detrt.api.detector import Detector
from detrt.api.models.backends import require_runnable
from detrt.api.models.canvases import frame_sizes
from detrt.core.errors import DetrtError
from detrt.datasets.coco_ids import IdsFromLabels, IdsFromNames
from detrt.outputs.delivery import Delivery
from detrt.outputs.formats import CocoIds
from detrt.outputs.names import Protected
from detrt.outputs.plan import plan_outputs, wants_coco_results, wants_tracks
from detrt.tracking.options import TrackingOptions
from detrt.video.capture.settings import SourceSettings
from detrt.video.feeds import Feeds
from detrt.video.options import SourceOptions
from detrt.video.sources import Source, find_sources

_DEFAULT_WEB_ADDRESS = "127.0.0.1:8080"


def run(arguments: RunArguments) -> None:
    """All of `detrt run`. Ctrl-C finishes the outputs and is then raised again."""
    if "://" in str(arguments.model):
        raise DetrtError("The first argument is a URL, but must be the model: detrt run MODEL SOURCE...")
    sources = find_sources(arguments.sources, SourceSettings(**arguments.given(SourceOptions)))
    feeds = Feeds(sources, wait=arguments.wait)

    targets = [str(target) for target in arguments.outputs]
    coco_ids = _coco_ids(arguments, targets, sources)
    protected = Protected(_inputs(arguments, sources), arguments.overwrite)
    outputs = plan_outputs(targets, sources, protected, arguments.segment, feeds.failures, coco_ids)
    web_address = arguments.web_address or (_DEFAULT_WEB_ADDRESS if arguments.web else None)
    tracking = arguments.part(TrackingOptions)
    if arguments.trails or wants_tracks(targets):
        tracking = replace(tracking, track=True)

    delivery = Delivery(feeds, outputs, arguments.show, web_address, arguments.trails)
    with delivery, _detector(arguments, sources) as detector:
        if coco_ids:
            coco_ids.learn_classes(detector.labels)
        delivery.name_model(Path(arguments.model).name, detector.conf)
        delivery.deliver(detector.results(feeds, tracking))
    feeds.raise_failures()


def _coco_ids(arguments: RunArguments, targets: Sequence[str], sources: Sequence[Source]) -> CocoIds | None:
    if wants_coco_results(targets):
        return IdsFromLabels(sources, Path(arguments.ids)) if arguments.ids else IdsFromNames(sources)
    if arguments.ids:
        raise DetrtError("--ids gives the ids for COCO results, and no output is one. Add -o results.json.")
    return None


def _inputs(arguments: RunArguments, sources: Sequence[Source]) -> list[Path]:
    """Every file that the run reads."""
    sidecar = f"{arguments.model}.json"
    media = [source.address for source in sources if not source.live]
    return [Path(name) for name in (arguments.model, sidecar, arguments.ids, *media) if name]


def _detector(arguments: RunArguments, sources: Sequence[Source]) -> Detector:
    options = arguments.given(DetectorOptions)
    if arguments.ids:
        options.setdefault("conf", CONF_FOR_SCORING)
    is_named = require_runnable(arguments.model) is not None
    like = frame_sizes(sources, arguments.wait) if is_named else None
    return Detector(arguments.model, classes=arguments.classes, like=like, **options)
