"""Follows relative imports, to find the files of ours that some code needs."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import ROOT


def _imported(file: Path, source: str) -> Iterator[Path]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            parts = (node.module or "").split(".")
            base = file.parents[node.level - 1] if node.level else Path("src")
            module = base.joinpath(*parts)
            for candidate in (module, *(module / alias.name for alias in node.names)):
                yield candidate.with_suffix(".py")
                # An import also runs the packages on its way, and they may import more.
                yield from (package / "__init__.py" for package in (candidate, *candidate.parents))


def needed_by(sources: Iterable[tuple[Path, str]]) -> list[Path]:
    """The files of this repository that `sources` import, directly or not, with their packages' `__init__.py`."""
    pending, found = list(sources), set()
    while pending:
        for path in _imported(*pending.pop()):
            if path not in found and (ROOT / path).is_file():
                found.add(path)
                pending.append((path, (ROOT / path).read_text(encoding="utf-8")))
    return with_packages(found)


def with_packages(files: Iterable[Path]) -> list[Path]:
    found = set(files)
    inits = {parent / "__init__.py" for path in found for parent in path.parents}
    return sorted(found | {path for path in inits if (ROOT / path).is_file()})
