"""Writes one patch, with all that it needs, as a mailbox for `git am -3` and a draft description."""

import ast
import shutil
import tempfile
from pathlib import Path

from . import PACKAGE, ROOT, imports, series, subset, upstream
from .git import git
from .series import Patch


OUTPUT = ROOT / "build" / "pr"
# Upstream has test files with the names of ours, so ours get a folder of their own there.
TEST_FOLDER = Path("tests", "device_placement")


def exported_test(test: str | Path) -> str:
    return (TEST_FOLDER / Path(test).relative_to("tests")).as_posix()


def _test_files(patch: Patch) -> list[Path]:
    tests = {Path(test.partition("::")[0]) for test in patch.trailers("Test")}
    needed = imports.needed_by((test, (ROOT / test).read_text(encoding="utf-8")) for test in tests)
    files = imports.with_packages([*tests, *(path for path in needed if path.parts[0] == "tests")])
    text = "".join((ROOT / path).read_text(encoding="utf-8") for path in files)
    return files + [path.relative_to(ROOT) for path in (ROOT / "tests" / "fixtures").iterdir() if path.name in text]


def _commit(patch: Patch, earlier: list[Patch], folder: Path, with_tests: bool) -> None:
    subset.apply([*earlier, patch], folder)
    for file in _test_files(patch) if with_tests else ():
        (folder / exported_test(file)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / file, folder / exported_test(file))
    git(folder, "add", "--all")
    git(folder, "commit", "--message", f"{patch.subject}\n\n{patch.reason}")


def _source_of(test: str) -> str:
    file, *names = test.split("::")
    text = (ROOT / file).read_text(encoding="utf-8")
    tests = [node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.ClassDef, ast.FunctionDef))]
    node = next(node for node in tests if (node.name == names[-1] if names else node.name.startswith("test")))
    start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return "\n".join(line[node.col_offset :] for line in text.splitlines()[start - 1 : node.end_lineno])


def _description(patch: Patch, dependencies: list[Patch], changes: str) -> str:
    tests = patch.trailers("Test")
    sections = [
        f"# {patch.subject}",
        "## What fails",
        f"```bash\nRUN_SLOW=1 pytest {' '.join(map(exported_test, tests))}\n```",
        f"```python\n{_source_of(tests[0])}\n```",
        f"## The cause\n\n{patch.reason}",
        f"## The fix\n\n{patch.subject}.\n\n```\n{changes}```",
    ]
    if dependencies:
        sections.append("It builds on the commits before it:\n\n" + "\n".join(f"- {p.subject}" for p in dependencies))
    return "\n\n".join(sections) + "\n"


def write(name: str) -> None:
    patch = series.find(name)
    dependencies = series.dependencies(patch)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        upstream.copy(upstream.fetched(), folder / PACKAGE)
        git(folder, "init")
        git(folder, "add", "--all")
        git(folder, "commit", "--message", "upstream")
        for index, each in enumerate([*dependencies, patch]):
            _commit(each, dependencies[:index], folder, with_tests=each is patch)
        # With the ids of upstream's files, which `git am -3` needs once they have changed.
        mailbox = git(
            folder, "format-patch", "--stdout", "--full-index", "--no-signature", f"-{len(dependencies) + 1}"
        )
        changes = git(folder, "diff", "--stat=119", "HEAD~", "--", "src")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    stem = patch.path.stem
    (OUTPUT / f"{stem}.mbox").write_bytes(mailbox.encode())
    (OUTPUT / f"{stem}.md").write_text(_description(patch, dependencies, changes), encoding="utf-8")
    print(f"Wrote {(OUTPUT / stem).relative_to(ROOT)}.mbox and .md. Apply the first to upstream with `git am -3`.")
