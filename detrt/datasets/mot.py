"""Labelled tracks in MOTChallenge's format: frame, id, left, top, width, height[, scored[, class, visibility]]."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.classes import name_key
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.datasets.labels import read_labels

log = logging.getLogger(__name__)

_FRAME, _ID, _LEFT, _TOP, _WIDTH, _HEIGHT, _SCORED, _CLASS = range(8)
_FEWEST_COLUMNS = 6
_MOST_COLUMNS = 10
_LAYOUT = "A line of MOTChallenge labels starts with frame, id, left, top, width, height."
_HEADER = re.compile(r"\W*frame.*id.*(left|x).*(top|y).*w.*h.*", re.IGNORECASE)

_PEDESTRIAN = 1
_DISTRACTORS = (2, 7, 8, 12)  # a person on a vehicle, a static person, a distractor and a reflection
_DISTRACTORS_OF_MOT20 = (*_DISTRACTORS, 6)  # and a vehicle with no motor
_CLASS_NAMES = "labels.txt"  # beside the labels, as CVAT exports them

_MOST_OUTSIDE = 0.1  # the share of boxes whose centres may lie outside the frame
_MOST_UNLABELLED = 0.1  # the share of frames that may have no line, with no warning


@dataclass(frozen=True, eq=False)
class TrackLabels:
    """The labelled boxes of one video, in the order of their frames."""

    path: Path
    frame: NDArray[np.int64]  # [N], from 0 as `Frame.index` is
    track_id: NDArray[np.int64]  # [N]
    xyxy: NDArray[np.float64]  # [N, 4]
    scored: NDArray[np.bool_]  # [N]: an object to find
    distractor: NDArray[np.bool_]  # [N]: a detection on it is neither right nor wrong

    @classmethod
    def load(cls, path: str | Path, classes: Sequence[str] = ("person",)) -> "TrackLabels":
        """`classes` chooses among the names in a labels.txt beside the file, if that scores several classes."""
        path = Path(path)
        table = _read_table(path)
        _require_frames_and_boxes(table)
        scored, distractor = _roles(table, classes)
        _require_tracks(table.only(scored))
        order = np.argsort(table.cells[:, _FRAME], kind="stable")
        cells = table.cells[order]
        corners = cells[:, [_LEFT, _TOP]]
        xyxy = np.hstack([corners, corners + cells[:, [_WIDTH, _HEIGHT]]])
        frame = cells[:, _FRAME].astype(np.int64) - 1
        return cls(path, frame, cells[:, _ID].astype(np.int64), xyxy, scored[order], distractor[order])

    @classmethod
    def of_tracks(cls, found: Sequence[Detections], path: Path) -> "TrackLabels":
        """A run's tracks as labels. `found` has one entry for each frame of the video at `path`."""
        frame = np.repeat(np.arange(len(found)), [len(each) for each in found])
        track_id = np.concatenate([tracker_ids(each) for each in found])
        xyxy = np.vstack([each.xyxy for each in found]).astype(np.float64)
        return cls(path, frame, track_id, xyxy, np.ones(len(frame), bool), np.zeros(len(frame), bool))

    def rows_of(self, frame: int) -> slice:
        first, end = np.searchsorted(self.frame, [frame, frame + 1]).tolist()
        return slice(first, end)

    def require_size(self, size: Size, video: str) -> None:
        """Refuses boxes that plainly belong to larger frames. A box may reach beyond the frame's edge."""
        boxes = self.xyxy[self.scored]
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        outside = ((centres < 0) | (centres > size)).any(1)
        if outside.mean() > _MOST_OUTSIDE:
            raise DetrtError(
                f"{outside.sum()} of the {len(boxes)} boxes of {self.path} are centred outside the {size[0]}x{size[1]} "
                f"frames of {video}. Give the video at the size at which it was labelled, and boxes as left, top, "
                "width and height."
            )

    def require_length(self, frames: int, video: str) -> None:
        """Refuses labels beyond the video's end, and warns if much of it has none."""
        last = int(self.frame[-1]) + 1
        if last > frames:
            raise DetrtError(
                f"{self.path} goes on to frame {last}, but {video} has {frames} frames. "
                "Give the video that was labelled, whole and at the same frame rate."
            )
        labelled = len(np.unique(self.frame))
        if frames - labelled > _MOST_UNLABELLED * frames:
            log.warning(
                "%s has boxes in only %d of the %d frames of %s, from frame %d to %d. "
                "Whatever is found in the others counts as false.",
                *(self.path, labelled, frames, video, self.frame[0] + 1, last),
            )


def tracker_ids(found: Detections) -> NDArray[np.int64]:
    """Those of one frame, in which each detection must have an id of its own."""
    ids = [] if found.tracker_id is None else found.tracker_id.tolist()
    if len(set(ids)) != len(found):
        raise ValueError(
            f"Each of a frame's {len(found)} detections needs a tracker_id of its own, but they have {ids}"
        )
    return np.array(ids, np.int64)


@dataclass(frozen=True, eq=False)
class _Table:
    """The numbers in a file, and the line of each row."""

    path: Path
    cells: NDArray[np.float64]  # [N, 6 to 10]
    lines: NDArray[np.int64]  # [N], from 1

    def only(self, rows: NDArray[np.bool_]) -> "_Table":
        return replace(self, cells=self.cells[rows], lines=self.lines[rows])

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Names the first of the `wrong` rows, if there is one."""
        if wrong.any():
            raise DetrtError(f"Line {self.lines[wrong][0]} of {self.path} {problem}")


def _read_table(path: Path) -> _Table:
    require_file(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DetrtError(f"{path} is not UTF-8 text. Save it as UTF-8. {_LAYOUT}") from error
    has_decimal_commas = re.search(r";[^;\n]*\d,\d", text)
    if has_decimal_commas and (point := re.search(r"\d+\.\d+", text)):
        line_number = text.count("\n", 0, point.start()) + 1
        raise DetrtError(
            f"Line {line_number} of {path} has {point[0]}, but the file has decimal commas. "
            "Write its numbers with one decimal sign, and nothing between thousands."
        )
    rows: dict[int, list[float]] = {}  # by line
    for number, line in enumerate(text.splitlines(), 1):
        cells = _cells(line)
        is_header = not rows and _HEADER.fullmatch(line)
        if cells and not is_header and not line.lstrip().startswith("#"):
            rows[number] = _numbers(cells, f"Line {number} of {path}")
    if not rows:
        raise DetrtError(f"{path} has no boxes to compare with. {_LAYOUT}")
    first = min(rows)
    for number, row in rows.items():
        if len(row) != len(rows[first]):
            raise DetrtError(
                f"Line {number} of {path} has {len(row)} columns, but line {first} has {len(rows[first])}. "
                "Give each line the same columns, with a point for decimals."
            )
    return _Table(path, np.array(list(rows.values())), np.array(list(rows)))


def _cells(line: str) -> list[str]:
    """Between semicolons, commas or else spaces; without quotes, or a spreadsheet's empty columns at the end."""
    line = line.replace('"', "").strip().rstrip(",; \t")
    if ";" in line:  # a spreadsheet writes these where the comma is the decimal sign
        return line.replace(",", ".").split(";")
    return line.split(",") if "," in line else line.split()


def _numbers(cells: Sequence[str], place: str) -> list[float]:
    numbers = []
    for cell in cells:
        try:
            numbers.append(float(cell))
        except ValueError:
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]):
            raise DetrtError(f"{place} has {cell.strip()[:40]!r} where a number belongs. {_LAYOUT}")
    if not _FEWEST_COLUMNS <= len(numbers) <= _MOST_COLUMNS:
        raise DetrtError(f"{place} has {len(numbers)} columns, not {_FEWEST_COLUMNS} to {_MOST_COLUMNS}. {_LAYOUT}")
    return numbers


def _is_whole(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (values % 1 == 0) & (np.abs(values) < 2**53)


def _require_frames_and_boxes(table: _Table) -> None:
    frames = table.cells[:, _FRAME]
    sides = table.cells[:, [_WIDTH, _HEIGHT]]
    table.refuse(~_is_whole(frames), f"has a frame that is not whole. {_LAYOUT}")
    table.refuse(~_is_whole(table.cells[:, _ID]), f"has an id that is not whole. {_LAYOUT}")
    table.refuse(frames < 0, "has a negative frame. MOTChallenge counts frames from 1.")
    table.refuse(frames == 0, "is of frame 0, but MOTChallenge counts frames from 1. Add 1 to each line's frame.")
    table.refuse(sides.min(1) < 0, f"has a negative width or height. {_LAYOUT}")
    if sides.max() <= 1:
        raise DetrtError(
            f"No box of {table.path} is over 1 wide or high. Give them in pixels, not shares of the frame."
        )


def _require_tracks(table: _Table) -> None:
    table.refuse(
        table.cells[:, _ID] < 0,
        "has a negative id, so its box is in no track. A detector's results, such as det.txt, have the id -1, and so "
        "do shapes that CVAT did not link. Give labels with an id for each object, such as gt.txt.",
    )
    is_repeat = np.ones(len(table.cells), bool)
    _, firsts = np.unique(table.cells[:, [_FRAME, _ID]], axis=0, return_index=True)
    is_repeat[firsts] = False
    table.refuse(is_repeat, "repeats the frame and id of an earlier line. Give each object one box in a frame.")


def _roles(table: _Table, wanted: Sequence[str]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which rows are scored, and which are distractors."""
    count, columns = table.cells.shape
    marked = table.cells[:, _SCORED] != 0 if columns > _SCORED else np.ones(count, bool)
    if not marked.any():
        raise DetrtError(f"Each line of {table.path} has 0 in its seventh column, which leaves it unscored. Write 1.")
    no_distractors = np.zeros(count, bool)
    has_classes = columns > _CLASS and _is_whole(table.cells[:, _CLASS]).all()  # MOT15 has a position in metres there
    if not has_classes:
        return marked, no_distractors

    classes = table.cells[:, _CLASS].astype(np.int64)
    marked_classes = np.unique(classes[marked]).tolist()
    is_named = table.path.with_name(_CLASS_NAMES).is_file() and table.path.name != _CLASS_NAMES
    if len(marked_classes) > 1 and is_named:
        return marked & np.isin(classes, _named_classes(table.path, marked_classes, wanted)), no_distractors
    if len(marked_classes) > 1:
        _report_unnamed_classes(table.path, marked_classes)
    if _PEDESTRIAN not in marked_classes:
        return marked, no_distractors
    is_mot20 = re.search(r"MOT20-\d", str(table.path.resolve()))  # nothing in the file tells
    distractors = _DISTRACTORS_OF_MOT20 if is_mot20 else _DISTRACTORS
    return marked & (classes == _PEDESTRIAN), np.isin(classes, distractors)


def _named_classes(path: Path, present: Sequence[int], wanted: Sequence[str]) -> list[int]:
    """Those of the `present` classes that have a `wanted` name. A list of names counts from 1."""
    names_file = path.with_name(_CLASS_NAMES)
    names = read_labels(names_file)
    by_id = names if isinstance(names, Mapping) else dict(enumerate(names, 1))
    present_names = {id_: by_id.get(id_, f"class {id_}") for id_ in present}
    keys = {name_key(name) for name in wanted}
    if "person" in keys:
        keys.add("pedestrian")
    chosen = [id_ for id_, name in present_names.items() if name_key(name) in keys]
    if not chosen:
        raise DetrtError(
            f"{path} has no tracks of {' or '.join(wanted)}. By {names_file}, it has "
            f"{', '.join(present_names.values())}. Choose among them with --classes."
        )
    return chosen


def _report_unnamed_classes(path: Path, present: Sequence[int]) -> None:
    problem = f"{path} has the classes {', '.join(map(str, present))}"
    cure = f"To choose with --classes, put their names in {_CLASS_NAMES} beside it, one a line from class 1."
    if _PEDESTRIAN not in present:
        raise DetrtError(f"{problem}, and MOTChallenge scores only class 1. {cure}")
    log.warning("%s. Only class 1 is scored, as in MOTChallenge. %s", problem, cure)
