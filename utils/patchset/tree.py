"""`tree/`: a git repository of pristine upstream plus one commit per patch, with our modules linked in."""

import os
import re
import shutil
import tempfile
from importlib.metadata import Distribution
from pathlib import Path

from . import PACKAGE, ROOT, PatchsetError, package, series, table, upstream
from .git import git
from .series import Patch


FOLDER = ROOT / "tree"
BASE = "upstream"
# Marks the last commit that came from patches/ or went there, so that nothing newer is thrown away.
SYNCED = "synced"


def exists() -> bool:
    return (FOLDER / ".git").exists()


def base_subject(version: str) -> str:
    return f"transformers {version}"


def ensure(stock: Distribution) -> None:
    """Brings `tree/` to the state of `patches/`."""
    patches = series.read()
    if not exists():
        _create(stock)
    has_other_base = git(FOLDER, "log", "-1", "--format=%s", BASE).strip() != base_subject(upstream.VERSION)
    if has_other_base or commits() != patches:
        if uncommitted() or git(FOLDER, "rev-parse", "HEAD") != git(FOLDER, "rev-parse", SYNCED):
            raise PatchsetError("tree/ has work that is not in patches/. Run `make patches`, or delete tree/.")
        if has_other_base:
            shutil.rmtree(FOLDER)
            _create(stock)
        _import(patches)
    _link_modules()


def export(base: str = BASE) -> None:
    if not exists():
        raise PatchsetError("There is no tree/ to export. Run `make tree`.")
    if changes := uncommitted():
        raise PatchsetError(f"Commit these in tree/ first (a new module of ours goes in src/):\n{changes}")
    if git(FOLDER, "branch", "--show-current").strip() != "main":
        raise PatchsetError("tree/ is not on its main branch. Finish or abort the rebase there first.")
    patches = commits(base)
    if len({patch.name for patch in patches}) < len(patches):
        raise PatchsetError("Two commits in tree/ have the same subject, so their patches would have the same name.")
    series.write(patches)
    table.PAGE.write_text(table.render(patches), encoding="utf-8")
    git(FOLDER, "tag", "--force", SYNCED)


def disagreements(patches: list[Patch]) -> list[str]:
    problems = [f"tree/ has uncommitted changes:\n{changes}"] if (changes := uncommitted()) else []
    if (in_tree := commits()) != patches:
        names = ", ".join(sorted({patch.name for patch in set(in_tree) ^ set(patches)})) or "their order"
        problems.append(f"tree/ and patches/ differ in {names}. Run `make patches` or `make tree`.")
    return problems


def commits(base: str = BASE) -> list[Patch]:
    """The commits of `tree/`, less all that differs between two exports of one change."""
    options = ["--zero-commit", "--no-signature", "--no-stat", "--keep-subject", "--filename-max-length=200"]
    patches = []
    with tempfile.TemporaryDirectory() as folder:
        for path in map(Path, git(FOLDER, "format-patch", *options, "-o", folder, base).splitlines()):
            text = re.sub(r"^index \w+\.\.\w+.*\n", "", path.read_bytes().decode(), flags=re.MULTILINE)
            patches.append(Patch(path.name.partition("-")[2].lower().replace("_", "-"), text))
    return patches


def uncommitted() -> str:
    return git(FOLDER, "status", "--porcelain").rstrip()


def _create(stock: Distribution) -> None:
    shutil.rmtree(FOLDER / PACKAGE, ignore_errors=True)
    upstream.copy(stock, FOLDER / PACKAGE)
    git(FOLDER, "init", "--initial-branch=main")
    git(FOLDER, "add", "--all")
    git(FOLDER, "commit", "--message", base_subject(upstream.VERSION))
    git(FOLDER, "tag", BASE)
    git(FOLDER, "tag", SYNCED)


def _import(patches: list[Patch]) -> None:
    git(FOLDER, "reset", "--hard", BASE)
    for patch in patches:
        git(FOLDER, "tag", "--force", SYNCED)
        try:
            git(FOLDER, "am", "--keep", patch.path, failure=f"patches/{patch.name} does not apply")
        except PatchsetError:
            git(FOLDER, "am", "--quit")
            raise
    git(FOLDER, "tag", "--force", SYNCED)


def _link_modules() -> None:
    for path in list((FOLDER / PACKAGE).rglob("*")):
        if path.is_symlink():
            path.unlink()
    modules = package.our_modules()
    for module in modules:
        link = FOLDER / module
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(ROOT / module, link.parent))
    ignored = ["__pycache__/", "*.egg-info/", *(f"/{module.as_posix()}" for module in modules)]
    (FOLDER / ".git" / "info").mkdir(exist_ok=True)
    (FOLDER / ".git" / "info" / "exclude").write_text("\n".join(ignored) + "\n", encoding="utf-8")
