"""
The tests of patches for upstream. `tests/upstream/X` holds classes that belong at the end of upstream's `tests/X`.

No release of upstream has those files, so a pull request appends to them without quoting a line.
"""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

from . import ROOT
from .series import Patch


FOLDER = Path("tests", "upstream")
# What upstream's own tests may import
LIBRARIES = {"transformers", "torch", "numpy", "tokenizers", "peft", "parameterized", "pytest"}
LIBRARIES |= sys.stdlib_module_names


def exported(test: str) -> str:
    return ("tests" / Path(test).relative_to(FOLDER)).as_posix()


def additions(patch: Patch) -> dict[str, str]:
    """By upstream's path: the patch's classes, under the imports that they use."""
    classes: dict[str, list[str]] = {}
    for test in patch.trailers("Test"):
        classes.setdefault(test.partition("::")[0], []).append(_lines(test, _class_of(test)))
    return {exported(file): _with_imports(file, "\n\n\n".join(texts)) for file, texts in classes.items()}


def script(patch: Patch) -> str:
    """The patch's first test, as a program."""
    test = patch.trailers("Test")[0]
    method = next(node for node in _class_of(test).body if isinstance(node, ast.FunctionDef))
    body = textwrap.dedent(_lines(test, method, start=method.lineno + 1))
    return _with_imports(test.partition("::")[0], "self = unittest.TestCase()\n" * ("self." in body) + body)


def problems(patch: Patch) -> list[str]:
    found = []
    for test in patch.trailers("Test"):
        if not Path(test).is_relative_to(FOLDER) or test.count("::") != 1:
            found.append(f"has a test that is not a class under {FOLDER}: {test}")
        elif (ROOT / test.partition("::")[0]).is_file():
            found += [f"has a test that imports {name}, which upstream lacks" for name in _foreign_imports(test)]
    return found


def _foreign_imports(test: str) -> list[str]:
    names = []
    for node in ast.walk(_parsed(test)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append("." * node.level + (node.module or ""))

    def is_ours(name: str) -> bool:
        path = ROOT.joinpath("src", *name.split("."))
        return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()

    return [name for name in names if name.partition(".")[0] not in LIBRARIES or is_ours(name)]


def _text(test: str) -> str:
    return (ROOT / test.partition("::")[0]).read_text(encoding="utf-8")


def _parsed(test: str) -> ast.Module:
    return ast.parse(_text(test))


def _class_of(test: str) -> ast.ClassDef:
    name = test.partition("::")[2]
    return next(node for node in _parsed(test).body if isinstance(node, ast.ClassDef) and node.name == name)


def _lines(test: str, node: ast.ClassDef | ast.FunctionDef, start: int | None = None) -> str:
    start = start or min(each.lineno for each in (node, *node.decorator_list))
    return "\n".join(_text(test).splitlines()[start - 1 : node.end_lineno])


def _with_imports(file: str, code: str) -> str:
    imports = [ast.unparse(node) for node in _parsed(file).body if isinstance(node, (ast.Import, ast.ImportFrom))]
    command = [sys.executable, "-m", "ruff", "check", "--quiet", "--select=F401,I", "--fix-only", "-"]
    text = "\n".join([*imports, "", "", code, ""])
    return subprocess.run(command, input=text, cwd=ROOT, capture_output=True, text=True, check=True).stdout
