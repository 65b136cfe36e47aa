"""`transformers doctor`: check this machine from the command line."""

import json
from typing import Annotated, Literal

import typer

from ..utils import is_torch_available
from .options import with_one_line_errors


TIME_LIMIT = 90


@with_one_line_errors
def doctor(
    # The command group turns `--json` into this, and would swallow it if there were no `--format`.
    output_format: Annotated[
        Literal["text", "json"], typer.Option("--format", help="Text is a Markdown table. Short: --json.")
    ] = "text",
    time_limit: Annotated[
        int, typer.Option(min=1, max=86400, help="The seconds after which a check counts as hung.")
    ] = TIME_LIMIT,
) -> None:
    """Try splitting, offloading, drafts and replay on this machine, and print a table that is safe to share."""
    if not is_torch_available():
        raise ImportError("The checks need PyTorch: pip install torch")
    from ..doctor.report import examine

    typer.echo("Checking this machine, which takes up to a minute.", err=True)
    report = examine(time_limit)
    typer.echo(json.dumps(report.to_dict(), indent=2) if output_format == "json" else report)
    if not report.passed:
        raise SystemExit(1)
