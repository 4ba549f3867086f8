"""detrt export"""

from detrt.api.arguments import ExportArguments
from detrt.cli.command import command


@command
def export(arguments: ExportArguments) -> None:
    """Export a model to ONNX, and check it against PyTorch."""
    from detrt.api.export import export_onnx

    manifest = export_onnx(**vars(arguments))
    width, height = manifest.canvas
    if manifest.checked:
        state = "checked" if manifest.confirmed else "unconfirmed: it matches PyTorch only under the assumed settings"
    else:
        state = "unchecked"
    print(f"Wrote {arguments.path}: {width}x{height}, {state}.")
    if manifest.accuracy:
        print(f"AP {manifest.accuracy['ap']:.1f}, AP50 {manifest.accuracy['ap50']:.1f} on {arguments.data}")
