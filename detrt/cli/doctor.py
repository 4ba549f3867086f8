"""detrt doctor"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from detrt.cli.command import Json
from detrt.cli.results import require_json, write_json
from detrt.core.files import atomic, require_output

SELFTEST_REPORT = Path("detrt-selftest.txt")


def doctor(
    selftest: Annotated[
        bool, typer.Option("--selftest", help="Also test each kernel, plugin and precision on the GPU.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=f"The report to write. Default with --selftest: {SELFTEST_REPORT}."
        ),
    ] = None,
    json_path: Json = None,
) -> None:
    """Examine this machine, and say how to mend what is wrong."""
    from detrt.doctor.checkup import examine, report

    output = output or (SELFTEST_REPORT if selftest else None)
    if output:
        require_output(output)
    require_json(json_path, [], [output])
    findings = []
    for finding in examine(selftest):
        findings.append(finding)
        print(finding, flush=True)
    write_json(json_path, [asdict(finding) for finding in findings])
    problems = sum(finding.state == "problem" for finding in findings)
    print("\n1 problem." if problems == 1 else f"\n{problems or 'No'} problems.")
    if output:
        with atomic(output) as draft:
            draft.write_text(report(findings), encoding="utf-8", errors="replace")
        print(f"Wrote {output}. Attach it to a bug report.")
    raise typer.Exit(1 if problems else 0)
