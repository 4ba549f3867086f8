"""Class names in text files, as people, spreadsheets and annotation tools write them."""

import csv
import logging
import re
from pathlib import Path

from detrt.core.errors import DetrtError

log = logging.getLogger(__name__)

IGNORED = "__ignore__"  # LabelMe's id -1, which no model has

_FILLER = re.compile(r"|[,;\s]{2,}|```\w*|# .+")  # an empty row, or a comment. A lone sign may be a class.
_LEADING_ID = re.compile(r"(?P<id>\d+)(?:\s*[:,;=\t]\s*|[.)]?\s+)(?P<name>\S.*)")
_TRAILING_ID = re.compile(r"(?P<name>.*?[^\W\d].*?)(?P<gap>\s*[:,;=\t]\s*| +)(?P<id>\d+)")
_CVAT_ROW = re.compile(r"(?P<name>.+?):(\d+, ?\d+, ?\d+)?:[^:]*:[^:]*")  # label:color_rgb:parts:actions
_OPEN_IMAGES_ROW = re.compile(r"/[mg]/\w+,(?P<name>.+)")

_ID_WORDS = r"ids?|index|idx|no|nr|num|number"
_NAME_WORDS = r"class(es)?|labels?|names?|category|categories|(class|label|display)names?"
_KIND_WORDS = r"types?|kinds?|objects|objecttypes?"  # "object" is a usual name for a class
_COLUMN_WORDS = rf"{_NAME_WORDS}|{_KIND_WORDS}"
_HEADER_WORD = re.compile(rf"{_ID_WORDS}|{_COLUMN_WORDS}|(class|label)id|display|object|list|of|the|my|unnamed|0")
_ID_TITLE = re.compile(rf"({_NAME_WORDS})? ?({_ID_WORDS})?|(type|object) ({_ID_WORDS})")
_NAME_TITLES = (r"display ?name", rf"^(?!super|parent).*({_NAME_WORDS})", _KIND_WORDS)  # the best first


def parse_labels(text: str, path: Path) -> list[str] | dict[int, str]:
    """The names in order, or by their ids if the text gives ids."""
    stripped = (line.strip() for line in text.splitlines())
    lines = [line for line in stripped if not _FILLER.fullmatch(line) and IGNORED not in line]
    if names := _names_in_rows(lines, _CVAT_ROW):
        return sorted(names, key=lambda name: name != "background")  # which is id 0 wherever CVAT lists it
    if names := _names_in_rows(lines, _OPEN_IMAGES_ROW):
        return names

    # A title may stand above the row of column names, but a class called "label" may stand anywhere in a list.
    titles_row = next((row for row, line in enumerate(lines[:-1]) if _names_columns(line)), None)
    start = 0 if titles_row is None else titles_row + 1
    is_lone_name = len(lines) == 1 and re.fullmatch(_KIND_WORDS, lines[0].lower())
    while start < len(lines) and _is_header(lines[start]) and not is_lone_name:
        start += 1
    if start:
        log.info("%r in %s is a header. If it is a class, number the lines, as in 1: person.", lines[start - 1], path)
    if titles_row is not None:
        return _from_table(lines[titles_row], lines[start:], path)
    names = [_cell(line) for line in lines[start:]]
    return _by_leading_ids(names) or _by_trailing_ids(names) or names


def _names_in_rows(lines: list[str], row: re.Pattern[str]) -> list[str]:
    """No names, unless every line is such a row."""
    matches = [match for match in map(row.fullmatch, lines) if match]
    return [_cell(match["name"]) for match in matches] if len(matches) == len(lines) else []


def _words(line: str) -> list[str]:
    return re.findall(r"[^\W_]+", line.lower())


def _is_header(line: str) -> bool:
    """Whether it is a title or a row of column names."""
    if re.fullmatch(r"#+ .+|//.+|sep=.|[-=]{3,}|.+:", line):
        return True
    columns = [words for words in map(_words, re.split(r"[,;\t]", line)) if words]
    known = [words for words in columns if all(map(_HEADER_WORD.fullmatch, words))]
    names_a_column = any(re.fullmatch(_COLUMN_WORDS, word) for word in _words(line))
    return names_a_column and len(known) >= min(2, len(columns))


def _names_columns(line: str) -> bool:
    has_columns = re.search(r"\w[\"']?\s*[,;\t]", line) is not None
    return has_columns and _is_header(line)


def _cell(text: str) -> str:
    """Without a list's bullet, a spreadsheet's empty columns, or quotes."""
    text = text.removeprefix("- ").strip(" \t,;") or text
    quoted = re.fullmatch(r"([\"'])([^\"']*)\1", text)
    return quoted[2] if quoted else text


def _by_leading_ids(lines: list[str]) -> dict[int, str]:
    """Numbering starts at 0 or 1 and leaves names that differ: "30 km/h" and "1 cent, 2 cent" are names."""
    by_id = {int(match["id"]): _cell(match["name"]) for match in map(_LEADING_ID.fullmatch, lines) if match}
    has_title = len(by_id) == len(lines) - 1 > 1 and all(re.match(r"\d+\s*[:,;=\t]", line) for line in lines[1:])
    is_numbered = len(by_id) == len(lines) > 0 or has_title
    names_differ = len(set(by_id.values())) > 1 or len(lines) == 1
    return by_id if is_numbered and min(by_id) < 2 and names_differ else {}


def _by_trailing_ids(lines: list[str]) -> dict[int, str]:
    """As in "cat,0". But "grade 1, grade 2", "Boeing 737" and a lone "player 1" are names."""
    matches = [match for match in map(_TRAILING_ID.fullmatch, lines) if match]
    by_id = {int(match["id"]): _cell(match["name"]) for match in matches}
    if not by_id or len(set(by_id.values())) != len(lines) or min(by_id) > 1:
        return {}
    has_only_spaces = any(not match["gap"].strip(" ") for match in matches)
    counts_up = len(lines) > 1 and max(by_id) - min(by_id) == len(lines) - 1
    return by_id if counts_up or not has_only_spaces else {}


def _from_table(header: str, lines: list[str], path: Path) -> list[str] | dict[int, str]:
    """The column of names, by the column of ids if there is one."""
    titles, *rows = csv.reader([header, *lines], delimiter=max(",;\t", key=header.count), skipinitialspace=True)
    numbers: dict[str, list[str]] = {}  # columns, by their titles
    texts: dict[str, list[str]] = {}
    for title, column in zip(titles, zip(*filter(any, rows), strict=False), strict=False):
        cells = [cell.strip() for cell in column]
        columns = numbers if all(map(str.isdecimal, cells)) else texts
        columns.setdefault(" ".join(_words(title)), cells)

    names = next((texts[title] for pattern in _NAME_TITLES for title in texts if re.search(pattern, title)), None)
    if names is None:
        raise DetrtError(f"{path} has no column of names under {header!r}. Write one class name per line.")
    ids = next((numbers[title] for title in numbers if title and _ID_TITLE.fullmatch(title)), None)
    return dict(zip(map(int, ids), names, strict=True)) if ids else names
