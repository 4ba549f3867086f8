"""What an examination gives, and how it is kept from taking the doctor down."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from detrt.core.child import in_child
from detrt.core.errors import DetrtError


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report."""

    topic: str
    text: str
    state: Literal["ok", "note", "problem"] = "ok"  # a note is something that only some uses need
    cure: str = ""  # where the text does not end in one
    log: tuple[str, ...] = ()  # for a bug report
    crashed: bool = False

    def __str__(self) -> str:
        line = f"{self.state:8} {self.topic:22} {self.text}"
        return f"{line}\n{'':31} {self.cure}" if self.cure else line


def _gather(topic: str, examine: Callable[..., Iterable[Finding]], *args: Any) -> list[Finding]:
    findings = []
    try:
        for finding in examine(*args):
            findings.append(finding)
    except Exception as error:  # a broken installation fails in any way
        cause = str(error) if isinstance(error, DetrtError) else f"{type(error).__name__}: {error}"
        findings.append(Finding(topic, cause, "problem"))
    return findings


def isolated(topic: str, examine: Callable[..., Iterable[Finding]], *args: Any) -> list[Finding]:
    """Examines in a child process. If that raises or crashes, the cause becomes a problem of `topic`."""
    try:
        return in_child("The examination", _gather, topic, examine, *args)
    except DetrtError as error:
        return [Finding(topic, str(error), "problem", crashed=True)]
