"""What `transformers placement` and `transformers serve` share: reading a map, and reporting bad input."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer


BAD_INPUT = (ImportError, OSError, ValueError, typer.BadParameter)


class OptionError(ValueError):
    """Its text names the flag at fault, and needs no traceback."""


@contextmanager
def blaming(flag: str, errors: Any = BAD_INPUT) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except errors as error:
        raise OptionError(f"{flag}: {error}") from error


def with_one_line_errors(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return command(*args, **kwargs)
        except BAD_INPUT as error:
            typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
            # The command group is click's, which does not know `typer.Exit`.
            raise SystemExit(1) from None

    return run


def read_device_maps(path: str | Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The target's map and the draft's, from the output of `transformers placement --json` or from a bare map."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not a device map in JSON: {error}") from error
    is_plan = isinstance(content, dict) and isinstance(content.get("device_map"), dict)
    target = content["device_map"] if is_plan else content
    draft = content.get("assistant_device_map") if is_plan else None
    maps = [target] if draft is None else [target, draft]
    if not all(isinstance(each, dict) and each for each in maps):
        raise ValueError(f'{path} must hold a JSON object with entries, like {{"model": 0, "lm_head": 1}}.')
    if is_plan:
        from ..placement.planned_maps import PlannedMap

        target = PlannedMap(target)
        target.offload_pinned = content.get("offload_pinned") is True
        for name in ("prefill_chunk_size", "expert_cache"):
            value = content.get(name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"`{name}` in {path} must be a whole number above 0, but is {value!r}.")
            setattr(target, name, value)
    return target, draft


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {name!r} {count} times")
    return dict(pairs)
