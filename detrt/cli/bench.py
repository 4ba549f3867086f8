"""detrt bench"""

from collections.abc import Callable, Sequence

from detrt.api.arguments import BenchArguments
from detrt.cli.command import Json, command
from detrt.cli.results import print_table, require_json, write_json
from detrt.core.options import as_list
from detrt.evaluation.results import BenchResult, BenchRow, Percentiles

LAYERS_SHOWN = 15
SAMPLES_FOR_P99 = 100
STAGES = ("upload", "resize", "inference", "download", "drawing")

Cells = dict[str, str]  # one row of a table, by the column's heading


@command
def bench(arguments: BenchArguments, json_path: Json = None) -> None:
    """Measure the latency, throughput and energy of models."""
    from detrt.api.bench import bench

    require_json(json_path, [*as_list(arguments.models), arguments.data, arguments.source])
    result = bench(**vars(arguments))
    write_json(json_path, result)
    _print(result)


def _print(result: BenchResult) -> None:
    machine = result["machine"]
    rows = [row for row in result["results"] if not row["refused"]]
    backends = dict.fromkeys(row["backend"] for row in rows)
    print(f"{machine['gpu'] or 'No GPU in use'}; {machine['cpu'] or 'unknown'}, {machine['cores']} cores")
    print("; ".join([*backends, f"detrt {machine['detrt']}"]))
    print(f"Driver: {machine['driver'] or 'unknown'}. Power mode: {machine['power_mode'] or 'unknown'}.")

    width, height = result["frame_size"]
    pace = f", {result['streams'] or 1} stream(s) at {result['fps']:g} FPS" if result["fps"] else ""
    energy = f", with the energy of {machine['energy_of']}" if machine["energy_of"] else ""
    _print_section(f"Frame to boxes, in ms, on {width}x{height} frames{pace}", rows, _latency_cells)
    _print_section("Engine alone, in ms per batch", rows, _engine_cells)
    _print_section("Stages, median ms", rows, _stage_cells)
    _print_section(f"Hardware{energy}", rows, _hardware_cells)
    print(f"Peak host memory: {machine['peak_host_mb']:.0f} MB. Memory is that of all the models together.")

    for row in rows:
        if row.get("layers"):
            _print_layers(row)
    fewest = min(row["samples"] for row in rows)
    if fewest < SAMPLES_FOR_P99:
        print(f"\nWith as few as {fewest} frames timed, p99 is only the worst seen. Raise --seconds.")
    for row in result["results"]:
        if row["refused"]:
            print(f"\n{_title(row)} is left out. {row['refused']}")


def _print_section(heading: str, rows: Sequence[BenchRow], cells_of: Callable[[BenchRow], Cells]) -> None:
    print(f"\n{heading}")
    columns = list(cells_of(rows[0]))
    print_table([["", *columns], *([_title(row), *cells_of(row).values()] for row in rows)])


def _print_layers(row: BenchRow) -> None:
    layers = row["layers"]
    total = sum(layer["ms"] for layer in layers)
    print(f"\nThe slowest of the {len(layers)} layers of {_title(row)}, in ms")
    print_table(
        [[layer["name"][:80], _number(layer["ms"]), f"{layer['ms'] / total:.1%}"] for layer in layers[:LAYERS_SHOWN]]
    )


def _title(row: BenchRow) -> str:
    return f"{row['model']} {row['precision']}"


def _number(value: float | None, unit: str = "", digits: int = 2) -> str:
    if value is None:
        return "unknown"
    if value >= 100:
        digits = 0
    return f"{value:.{digits}f}{unit}"


def _percentile_cells(times: Percentiles) -> Cells:
    return {"p50": _number(times["p50"]), "p90": _number(times["p90"]), "p99": _number(times["p99"])}


def _latency_cells(row: BenchRow) -> Cells:
    cells = {"AP": _number(row["ap"], digits=1)} if "ap" in row else {}
    cells |= _percentile_cells(row["frame_to_boxes_ms"])
    cells["frames/s"] = _number(row["throughput_fps"], digits=1)
    if row["holds_rate"] is not None:
        cells["holds the rate"] = "yes" if row["holds_rate"] else "no"
    return cells


def _engine_cells(row: BenchRow) -> Cells:
    return _percentile_cells(row["engine_ms"]) | {"frames/s": _number(row["engine_fps"], digits=1)}


def _stage_cells(row: BenchRow) -> Cells:
    times = row["stages_ms"]
    return {stage: _number(times[stage]["p50"]) if stage in times else "-" for stage in STAGES}


def _hardware_cells(row: BenchRow) -> Cells:
    clock = row["clock_mhz"]
    causes = row["throttling"]
    return {
        "GPU clock": f"{clock['min']:.0f}-{clock['max']:.0f} MHz" if clock else "unknown",
        "peak heat": _number(row["peak_celsius"], " C", digits=0),
        "throttling": "unknown" if causes is None else ", ".join(causes) or "none",
        "GPU memory": _number(row["peak_gpu_mb"], " MB", digits=0),
        "per frame": _number(row["joules_per_frame"], " J", digits=3),
    }
