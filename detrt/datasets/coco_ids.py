"""The ids under which `detrt run` writes COCO results: those of a label file, or else made from names."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from detrt.core.classes import learnt_classes
from detrt.core.errors import DetrtError
from detrt.datasets.coco import read_coco
from detrt.datasets.image_files import ListedImage
from detrt.outputs.formats import CocoIds
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Source

log = logging.getLogger(__name__)

_NAMES_SHOWN = 5


class IdsFromNames(CocoIds):
    """An image's id is its name with no suffix: as a number, if it is one and no other image's."""

    def __init__(self, sources: Sequence[Source]) -> None:
        slugs = {source.name: source.slug for source in sources if source.kind == "image"}
        numbers = Counter(int(slug) for slug in slugs.values() if slug.isdecimal())
        ids: dict[str, Any] = {}
        for name, slug in slugs.items():
            is_unique_number = slug.isdecimal() and numbers[int(slug)] == 1
            ids[name] = int(slug) if is_unique_number else slug
        super().__init__(ids)

    def learn_classes(self, labels: Sequence[str]) -> None:
        self.categories = {index: index for index in range(len(labels))}
        log.info(
            "In the COCO results, image_id is a file's name or a video frame's index, and category_id is the model's "
            "class id. To score them against a label file, add --ids instances.json."
        )


class IdsFromLabels(CocoIds):
    """Images meet the file's by the ends of their paths, and classes meet its categories as in `detrt eval`."""

    def __init__(self, sources: Sequence[Source], path: Path) -> None:
        plain = SourceSettings()
        for source in sources:
            if source.kind != "image":
                raise DetrtError(f"--ids {path} names images, and {source.name} is none. Give the labelled images.")
            if source.settings.resolution != plain.resolution or source.settings.flip != plain.flip:
                raise DetrtError(f"With --resolution or --flip, the boxes would not fit {path}. Leave them out.")
        self._dataset, listed = read_coco(path)
        super().__init__(_image_ids(sources, list(listed.values()), path))
        if not self.images:
            raise DetrtError(f"{path} lists none of these images, such as {sources[0].name}. Check --ids.")
        if unlisted := [source.name for source in sources if source.name not in self.images]:
            shown = ", ".join(unlisted[:_NAMES_SHOWN]) + (", and more" if len(unlisted) > _NAMES_SHOWN else "")
            log.warning("The COCO results leave out %d images that %s does not list: %s.", len(unlisted), path, shown)
        if absent := len(listed) - len(self.images):
            log.warning("%s lists %d more images than were given. Their objects will count as missed.", path, absent)

    def learn_classes(self, labels: Sequence[str]) -> None:
        path = self._dataset.path
        self.categories = self._dataset.categories_of(labels)
        if not self.categories:
            raise DetrtError(f"None of the model's classes is a category of {path}. Export it with --labels {path}.")
        if unmatched := [label for index, label in learnt_classes(labels).items() if index not in self.categories]:
            log.warning("The COCO results leave out the classes that %s lacks: %s.", path, ", ".join(unmatched))


def _image_ids(sources: Sequence[Source], listed: Sequence[ListedImage], path: Path) -> dict[str, Any]:
    """The image id of each source's name. Those that share the longest end of their paths pair up first."""
    entries = _by_ending({number: entry.name for number, entry in enumerate(listed)})
    files = _by_ending({source.name: Path(source.address).absolute() for source in sources})
    paired: dict[str, Any] = {}
    taken: set[int] = set()
    for ending in sorted(entries.keys() & files.keys(), key=len, reverse=True):
        names = [name for name in files[ending] if name not in paired]
        numbers = [number for number in entries[ending] if number not in taken]
        if not (names and numbers):
            continue
        if len(names) > 1 or len(numbers) > 1:
            raise DetrtError(
                f"{path} lists {len(numbers)} and the sources hold {len(names)} images whose paths end in "
                f"{'/'.join(ending)}, so their ids cannot be told. Keep the folders that the file names."
            )
        paired[names[0]] = listed[numbers[0]].id
        taken.add(numbers[0])
    return paired


def _by_ending(paths: Mapping[Any, PurePath]) -> dict[tuple[str, ...], list[Any]]:
    """The keys of the paths that end in each run of folders and a name."""
    keys = defaultdict(list)
    for key, path in paths.items():
        for start in range(len(path.parts)):
            keys[path.parts[start:]].append(key)
    return keys
