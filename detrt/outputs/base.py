"""What every output does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from detrt.runtime.pipeline import Result
from detrt.video.sources import Source


class Output(ABC):
    """Takes the results of `sources`. It creates nothing before its first `write`, and may write after `close`."""

    drawn = True  # whether it needs the frames' pixels
    cut_short = False  # whether the user stopped the run before its sources ended

    def __init__(self, name: str, sources: Sequence[Source]) -> None:
        self.name = name
        self.sources = {source.name: source for source in sources}
        self.live = any(source.live for source in sources)

    @abstractmethod
    def write(self, result: Result) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Writes what is held back. It is called when a camera is lost, since no later frame will do that."""

    def close(self, complete: bool) -> None:  # noqa: B027 (not every output holds something)
        """`complete` is false if the run ended in an error."""
