"""Figures on the terminal and in --json."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from detrt.core.errors import DetrtError
from detrt.core.files import atomic, require_output

_LARGEST_REPORT = 1 << 26  # bytes
_REPORT_KEYS = (  # of eval, inspect, bench, tune and distill
    {"model", "images", "classes"},
    {"model", "images", "agreement"},
    {"model", "images", "hota"},
    {"model", "manifest", "stages"},
    {"model", "manifest", "engine"},
    {"machine", "frame_size", "results"},
    {"summary", "report"},
    {"summary", "checkpoint"},
)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is set to the left, and the others to the right."""
    title_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for title, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        print("  ".join(["", title.ljust(title_width), *aligned]).rstrip())


def require_json(path: Path | None, inputs: Iterable[str | Path | None], outputs: Iterable[Path | None] = ()) -> None:
    """--json may replace an earlier --json of any verb, and nothing else."""
    if not path:
        return
    if path.resolve() in [output.resolve() for output in outputs if output]:
        raise DetrtError(f"--json {path} is also the name of another output. Choose a name of its own.")
    files = [Path(name) for name in inputs if name]
    sidecars = [Path(f"{file}.json") for file in files]  # an engine's is an input too
    require_output(path, files + sidecars)
    has_content = path.exists() and path.stat().st_size > 0
    if has_content and not _is_report(path):
        raise DetrtError(f"{path} exists, and holds no figures of detrt's. Give --json another name, or delete it.")


def _is_report(path: Path) -> bool:
    if path.stat().st_size > _LARGEST_REPORT:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    if isinstance(content, list):  # the doctor's findings
        return all(isinstance(finding, dict) and finding.keys() >= {"topic", "state"} for finding in content)
    return isinstance(content, dict) and any(content.keys() >= keys for keys in _REPORT_KEYS)


def write_json(path: Path | None, result: object) -> None:
    if path:
        with atomic(path) as draft:
            draft.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
