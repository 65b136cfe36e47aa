"""`transformers placement`: plan or explain a placement from the command line."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def placement(
    model: Annotated[str, typer.Argument(help="The model ID, or a folder with its config.json.")],
    assistant: Annotated[str | None, typer.Option(help="A draft model to place with it.")] = None,
    max_memory: Annotated[
        str | None, typer.Option(help="Such as 0=24GiB,1=24GiB,cpu=64GiB. By default, the free memory here.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="The number of prompts in a call.")] = 1,
    max_length: Annotated[int, typer.Option(help="The most tokens in a row, with its prompt.")] = 4096,
    num_beams: Annotated[int, typer.Option(help="The rows for each prompt.")] = 1,
    dtype: Annotated[str | None, typer.Option(help="Such as bfloat16. By default, the config's.")] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="MAP.json", help="Explain this device map in place of planning one.")
    ] = None,
    # The command group turns `--json` into this, and would swallow it if there were no `--format`.
    output_format: Annotated[
        Literal["text", "json"], typer.Option("--format", help="JSON has the maps, and sizes in bytes. Short: --json.")
    ] = "text",
) -> None:
    """Plan where a model's weights go, with room to generate, before loading anything."""
    from ..planning.planner import plan_placement

    try:
        own_map = None if check is None else _read_map(check.expanduser())
        plan = plan_placement(
            model, assistant, max_memory, batch_size, max_length, num_beams=num_beams, dtype=dtype, device_map=own_map
        )
    except (ImportError, OSError, ValueError) as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None
    typer.echo(json.dumps(plan.to_dict(), indent=2) if output_format == "json" else plan)


def _read_map(path: Path) -> Any:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not a device map in JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f'{path} must hold a JSON object, like {{"model": 0, "lm_head": 1}}.')
    # The output of `--json` is taken as it is.
    return content["device_map"] if isinstance(content.get("device_map"), dict) else content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {name!r} {count} times")
    return dict(pairs)
