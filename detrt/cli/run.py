"""detrt run"""

from detrt.api.arguments import RunArguments
from detrt.cli.command import command


@command
def run(arguments: RunArguments) -> None:
    """Detect objects in images, videos, cameras and streams."""
    from detrt.api.run import run

    run(arguments)
