"""detrt calibrate"""

from detrt.api.arguments import CalibrateArguments
from detrt.cli.command import command


@command
def calibrate(arguments: CalibrateArguments) -> None:
    """Make an INT8 model, and check it on unseen frames."""
    from detrt.api.calibrate import calibrate

    print(calibrate(**vars(arguments)))
    print(f"Wrote {arguments.output}.")
