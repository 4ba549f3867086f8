"""detrt tune"""

import sys
from pathlib import Path

from detrt.api.arguments import TuneArguments
from detrt.cli.command import Json, command
from detrt.cli.results import print_table, require_json, write_json
from detrt.core.options import as_list


@command
def tune(arguments: TuneArguments, json_path: Json = None) -> None:
    """Find the fastest variant of a model within an accuracy budget."""
    from detrt.api.tune import tune
    from detrt.tuning.report import front_rows

    output = Path(arguments.path)
    inputs = [arguments.model, *as_list(arguments.data), arguments.weights, str(arguments.labels or "")]
    require_json(json_path, inputs, [output, output.parent / f"{output.stem}.html"])
    try:
        result = tune(**vars(arguments))
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from the last variant that was finished.", file=sys.stderr)
        raise
    write_json(json_path, result)
    print_table(front_rows(result))
    print(*result["summary"], f"Wrote {output} and {result['report']}.", sep="\n")
