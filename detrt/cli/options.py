"""Options that mean the same in every verb."""

from pathlib import Path
from typing import Annotated

import typer

Check = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="IMAGES",
        help="An image or folder to check the result on; may be repeated. Default: the bundled photo.",
    ),
]
