"""What the checks of `export` and `build` share: their frames, and what a verdict leads to."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from detrt.errors import DetrtError
from detrt.files import SAMPLE_PHOTO
from detrt.matching import Agreement
from detrt.runtime.sources import list_images

log = logging.getLogger(__name__)

MAX_CHECK_IMAGES = 50

Paths = str | Path | Iterable[str | Path]


class CheckFailedError(DetrtError):
    """The result does not detect what its source does."""


def check_images(given: Paths | None) -> list[Path]:
    """The user's images, sampled evenly if they are many, or else the bundled photo."""
    paths = list_images(map(Path, [given] if isinstance(given, str | Path) else given or [SAMPLE_PHOTO]))
    if len(paths) <= MAX_CHECK_IMAGES:
        return paths
    log.info("Checking on %d of the %d images.", MAX_CHECK_IMAGES, len(paths))
    return [paths[i * len(paths) // MAX_CHECK_IMAGES] for i in range(MAX_CHECK_IMAGES)]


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
