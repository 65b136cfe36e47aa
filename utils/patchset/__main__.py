"""The commands behind the Makefile's work on patches."""

import argparse
from collections.abc import Callable
from typing import Any

from . import PatchsetError, prove, pull_request, rebase, series, table, tree, upstream


# Logic beyond this belongs in our modules: each line of a patch costs at every rebase.
MOST_ADDED_LINES = 900
# Each removed line is a conflict as soon as upstream touches it. A patch that upstream merges takes its own along.
MOST_REMOVED_LINES = 330
MOST_REMOVED_BY_THE_FORK = 150


def check() -> None:
    patches = series.read()
    problems = [problem for patch in patches for problem in series.header_problems(patch)]
    problems += series.order_problems(patches) or pull_request.problems(patches)
    if (added := sum(patch.added_lines for patch in patches)) > MOST_ADDED_LINES:
        problems.append(f"The patches add {added} lines to upstream's files, and may add {MOST_ADDED_LINES}.")
    if (removed := sum(patch.removed_lines for patch in patches)) > MOST_REMOVED_LINES:
        problems.append(f"The patches remove {removed} lines of upstream's, and may remove {MOST_REMOVED_LINES}.")
    if (removed := sum(patch.removed_lines for patch in patches if patch.is_fork_only)) > MOST_REMOVED_BY_THE_FORK:
        problems.append(f"The fork's own patches remove {removed} lines, and may remove {MOST_REMOVED_BY_THE_FORK}.")
    if table.PAGE.read_text(encoding="utf-8") != table.render(patches):
        problems.append(f"docs/{table.PAGE.name} is out of date. Run `make patches`.")
    if tree.exists():
        problems += tree.disagreements(patches)
    if problems:
        raise PatchsetError("\n".join(problems))
    print(f"{len(patches)} patches are in order.")


# With the name of the argument that each takes, or "*" for any number.
COMMANDS: dict[str, tuple[Callable[..., Any], str | None]] = {
    "stock": (upstream.fetched, None),
    "tree": (lambda: tree.ensure(upstream.fetched()), None),
    "export": (tree.export, None),
    "check": (check, None),
    "prove": (prove.prove, "*"),
    "pr": (pull_request.write, "PATCH"),
    "rebase": (rebase.start, "VERSION"),
    "rebase-continue": (rebase.resume, None),
    "rebase-abort": (rebase.abort, None),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m patchset", description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    command, takes = COMMANDS[options.command]
    arguments = [argument for argument in options.arguments if argument.strip()]
    if takes != "*" and len(arguments) != bool(takes):
        raise PatchsetError(f"Usage: make {options.command} {f'{takes}=...' if takes else ''}")
    command(arguments) if takes == "*" else command(*arguments)
