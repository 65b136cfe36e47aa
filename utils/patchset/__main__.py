"""The commands behind `make tree`, `make patches` and `make quality`."""

import argparse

from . import PatchsetError, series, tree, upstream


def check() -> None:
    patches = series.read()
    problems = [problem for patch in patches for problem in series.header_problems(patch)]
    if tree.exists():
        problems += tree.disagreements(patches)
    if problems:
        raise PatchsetError("\n".join(problems))
    print(f"{len(patches)} patches are in order.")


COMMANDS = {
    "stock": upstream.fetched,
    "tree": lambda: tree.ensure(upstream.fetched()),
    "export": tree.export,
    "check": check,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m patchset", description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    COMMANDS[parser.parse_args().command]()
