"""detrt distill"""

import sys
from pathlib import Path

from detrt.api.arguments import DistillArguments
from detrt.cli.command import Json, command
from detrt.cli.results import require_json, write_json
from detrt.core.options import as_list


@command
def distill(arguments: DistillArguments, json_path: Json = None) -> None:
    """Train a small model on what a large one detects in your footage."""
    from detrt.api.distill import distill
    from detrt.distillation.workshop import Workshop

    output = Path(arguments.path)
    inputs = [arguments.teacher, *as_list(arguments.data), arguments.student, arguments.weights]
    require_json(json_path, inputs, [output, output.parent / f"{output.stem}.pth"])
    try:
        result = distill(**vars(arguments))
    except KeyboardInterrupt:
        if Workshop(output).folder.exists():
            print("\nStopped. To go on, repeat the command with --resume.", file=sys.stderr)
        raise
    write_json(json_path, result)
    print(*result["summary"], f"Wrote {output} and {result['checkpoint']}.", sep="\n")
