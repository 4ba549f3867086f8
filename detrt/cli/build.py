"""detrt build"""

from detrt.api.arguments import BuildArguments
from detrt.cli.command import command


@command
def build(arguments: BuildArguments) -> None:
    """Build a TensorRT engine, and check it against the FP32 model."""
    from detrt.api.build import build_engine
    from detrt.engines.sidecar import sidecar_path

    output = arguments.output
    sidecar = build_engine(**vars(arguments))
    safer = f" ({sidecar.description})" if sidecar.safeguards or sidecar.failed_precision else ""
    print(f"Wrote {output}{safer} and {sidecar_path(output)}: {'checked' if sidecar.checked else 'unchecked'}.")
