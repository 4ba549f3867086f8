"""All the examinations, in order, and the report of them."""

import os
from collections.abc import Iterator, Sequence

from detrt.doctor import gpu, host, video
from detrt.doctor.findings import Finding, isolated

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "DETRT_CUDA", "LD_LIBRARY_PATH", "LD_PRELOAD")


def examine(selftest: bool = False) -> Iterator[Finding]:
    crashed = False
    for topic, examination in (
        ("Platform", host.machine),
        ("Packages", host.packages),
        ("GPU", gpu.cuda),
        ("TensorRT", gpu.tensorrt),
        ("OpenCV", video.opencv),
        ("Encoder", video.encoder),
    ):
        for finding in isolated(topic, examination):
            crashed |= finding.crashed
            yield finding
    if selftest and crashed:  # it would take this process down too, and the report with it
        yield Finding("Test", "not run, because of the crash above", "problem")
    elif selftest:
        try:
            from detrt.doctor.selftest import selftest as tests
        except Exception as error:  # a broken package, which is reported above
            yield Finding("Test", f"not run ({error})", "problem")
        else:
            yield from tests()


def report(findings: Sequence[Finding]) -> str:
    """Text for a bug report. It holds no frame, model, address or token, and the home folder is written as ~."""
    lines = [*map(str, findings), "", *(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)]
    for finding in findings:
        if finding.log:
            lines += ["", f"The last messages of {finding.topic}:", *finding.log]
    text = "\n".join(lines).rstrip() + "\n"
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path's may raise)
    return text.replace(f"{home}/", "~/") if home else text
