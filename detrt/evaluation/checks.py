"""What the checks of `export`, `calibrate` and `build` share: their frames, and what a verdict leads to."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError
from detrt.core.files import SAMPLE_PHOTO
from detrt.core.manifest import Manifest
from detrt.core.matching import Agreement
from detrt.core.options import Paths, as_list
from detrt.datasets.sampling import evenly
from detrt.video.sources import list_images

log = logging.getLogger(__name__)

MAX_CHECK_IMAGES = 50


class CheckFailedError(DetrtError):
    """The result does not detect what its source does."""


@contextmanager
def quietly(name: str = "detrt") -> Iterator[None]:
    """Keeps a logger to its errors, while a model that has been reported on is loaded again."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def warn_of_poor_fit(manifest: Manifest, sizes: Sequence[Size]) -> None:
    """Warns if frames of these sizes suit the model's canvas badly."""
    findings = (manifest.resize.poor_fit(size, manifest.canvas) for size in sizes)
    problems = [problem for problem in findings if problem]
    if problems:
        log.warning("For %d of the %d frames: %s", len(problems), len(sizes), problems[0])


def check_images(given: Paths | None) -> list[Path]:
    """The user's images, sampled evenly if they are many, or else the bundled photo."""
    paths = list_images(map(Path, as_list(given or SAMPLE_PHOTO)))
    if len(paths) > MAX_CHECK_IMAGES:
        log.info("Checking on %d of the %d images.", MAX_CHECK_IMAGES, len(paths))
    return evenly(paths, MAX_CHECK_IMAGES)


def conclude(results: Mapping[str, Agreement], subject: str, cure: str) -> bool:
    """Raises if any comparison failed. True if one passed, False if none could tell."""
    for title, agreement in results.items():
        if agreement.verdict == "failed":
            raise CheckFailedError(f"{subject} failed its check {title}: {agreement}. {cure}")
        log.info("Check %s: %s (%s).", title, agreement.verdict, agreement)
    passed = any(agreement.verdict == "passed" for agreement in results.values())
    if not passed:
        log.warning(
            "%s is marked unchecked: there were too few detections to judge it. "
            "Make it again with --check IMAGES, giving images in which it finds objects.",
            subject,
        )
    return passed
