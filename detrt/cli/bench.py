"""detrt bench"""

from typing import Any

from detrt.api.arguments import BenchArguments
from detrt.cli.command import Json, command
from detrt.cli.results import print_table, require_json, write_json
from detrt.core.options import as_list

LAYERS_SHOWN, SAMPLES_FOR_P99 = 15, 100


@command
def bench(arguments: BenchArguments, json_path: Json = None) -> None:
    """Measure the latency, throughput and energy of models."""
    from detrt.api.bench import bench

    require_json(json_path, [*as_list(arguments.models), arguments.data, arguments.source])
    result = bench(**vars(arguments))
    write_json(json_path, result)
    _print(result)


def _show(value: Any, unit: str = "", digits: int = 2) -> str:
    if value is None:
        return "unknown"
    return f"{value:.{0 if value >= 100 else digits}f}{unit}" if isinstance(value, int | float) else str(value)


def _print(result: dict[str, Any]) -> None:
    machine, fps, rows = result["machine"], result["fps"], [row for row in result["results"] if not row["refused"]]
    names = [f"{row['model']} {row['precision']}" for row in rows]
    print(f"{machine['gpu'] or 'No GPU in use'}; {_show(machine['cpu'])}, {machine['cores']} cores")
    print("; ".join([*dict.fromkeys(row["backend"] for row in rows), f"detrt {machine['detrt']}"]))
    print(f"Driver: {_show(machine['driver'])}. Power mode: {_show(machine['power_mode'])}.")
    pace = f", {result['streams'] or 1} stream(s) at {fps:g} FPS" if fps else ""
    print(f"\nFrame to boxes, in ms, on {'x'.join(map(str, result['frame_size']))} frames{pace}")

    def table(columns: dict[str, Any]) -> None:
        print_table(
            [
                ["", *columns],
                *([name, *(cell(row) for cell in columns.values())] for name, row in zip(names, rows, strict=True)),
            ]
        )

    def times(key: str) -> dict[str, Any]:
        return {p: lambda row, p=p: _show(row[key][p]) for p in rows[0][key]}

    columns = {"AP": lambda row: _show(row["ap"], digits=1)} if "ap" in rows[0] else {}
    columns |= times("frame_to_boxes_ms") | {"frames/s": lambda row: _show(row["throughput_fps"], digits=1)}
    table(columns | ({"holds the rate": lambda row: "yes" if row["holds_rate"] else "no"} if fps else {}))
    print("\nEngine alone, in ms per batch")
    table(times("engine_ms") | {"frames/s": lambda row: _show(row["engine_fps"], digits=1)})
    print("\nStages, median ms")
    stages = ("upload", "resize", "inference", "download", "drawing")
    table({s: lambda row, s=s: _show(row["stages_ms"][s]["p50"]) if s in row["stages_ms"] else "-" for s in stages})
    print("\nHardware" + (f", with the energy of {machine['energy_of']}" if machine["energy_of"] else ""))
    table(
        {
            "GPU clock": lambda row: _show(row["clock_mhz"] and "{min:.0f}-{max:.0f} MHz".format(**row["clock_mhz"])),
            "peak heat": lambda row: _show(row["peak_celsius"], " C", 0),
            "throttling": lambda row: (
                "unknown" if row["throttling"] is None else ", ".join(row["throttling"]) or "none"
            ),
            "GPU memory": lambda row: _show(row["peak_gpu_mb"], " MB", 0),
            "per frame": lambda row: _show(row["joules_per_frame"], " J", 3),
        }
    )
    print(f"Peak host memory: {machine['peak_host_mb']:.0f} MB. Memory is that of all the models together.")
    for name, row in zip(names, rows, strict=True):
        if layers := row.get("layers"):
            total = sum(layer["ms"] for layer in layers)
            print(f"\nThe slowest of the {len(layers)} layers of {name}, in ms")
            print_table([[x["name"][:80], _show(x["ms"]), f"{x['ms'] / total:.1%}"] for x in layers[:LAYERS_SHOWN]])
    if (fewest := min(row["samples"] for row in rows)) < SAMPLES_FOR_P99:
        print(f"\nWith as few as {fewest} frames timed, p99 is only the worst seen. Raise --seconds.")
    for row in result["results"]:
        if row["refused"]:
            print(f"\n{row['model']} {row['precision']} is left out. {row['refused']}")
