"""How our commands report bad input."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
