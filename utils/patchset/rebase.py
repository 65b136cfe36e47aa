"""Moves the patches to another upstream release. Nothing outside `tree/` changes until all of them have merged."""

from . import PACKAGE, ROOT, PatchsetError, tree, upstream
from .git import git


NEXT = "next-upstream"
INSTRUCTIONS = """
Settle the conflicts in tree/, and mark each file with `git -C tree add FILE`. Then run one of:
  make rebase-continue
  make rebase-abort      to go back to how it was
To drop the patch, since upstream has the fix, run `git -C tree reset --hard` before you continue."""


def _is_started() -> bool:
    return tree.exists() and bool(git(tree.FOLDER, "tag", "--list", NEXT))


def _is_stopped() -> bool:
    return (tree.FOLDER / ".git" / "rebase-merge").exists()


def start(version: str) -> None:
    if _is_started():
        raise PatchsetError(f"A rebase is under way.{INSTRUCTIONS}")
    version = version.strip().removeprefix("v")
    release = upstream.fetched(version)
    tree.ensure(upstream.fetched())
    if changes := tree.uncommitted():
        raise PatchsetError(f"Commit these in tree/ and run `make patches` first:\n{changes}")
    git(tree.FOLDER, "checkout", "--detach", tree.BASE)
    git(tree.FOLDER, "rm", "-r", "--quiet", PACKAGE)
    upstream.copy_unchecked(release, tree.FOLDER / PACKAGE)
    git(tree.FOLDER, "add", "--all")
    git(tree.FOLDER, "commit", "--allow-empty", "--message", tree.base_subject(version))
    git(tree.FOLDER, "tag", NEXT)
    git(tree.FOLDER, "checkout", "main")
    _merge("--onto", NEXT, tree.BASE)


def resume() -> None:
    if not _is_started():
        raise PatchsetError("No rebase is under way. Start one with `make rebase VERSION=x`.")
    _merge("--continue") if _is_stopped() else _finish()


def abort() -> None:
    if not _is_started():
        raise PatchsetError("No rebase is under way.")
    if _is_stopped():
        git(tree.FOLDER, "rebase", "--abort")
    git(tree.FOLDER, "reset", "--hard", tree.SYNCED)
    git(tree.FOLDER, "tag", "--delete", NEXT)
    print(f"Back on {upstream.VERSION}.")


def _merge(*arguments: str) -> None:
    try:
        git(tree.FOLDER, "-c", "core.editor=true", "rebase", *arguments)
    except PatchsetError:
        if not _is_stopped():
            raise
        subject = git(tree.FOLDER, "log", "-1", "--format=%s", "REBASE_HEAD").strip()
        files = git(tree.FOLDER, "diff", "--name-only", "--diff-filter=U")
        raise PatchsetError(f'"{subject}" conflicts in:\n{files}{INSTRUCTIONS}') from None
    _finish()


def _finish() -> None:
    if unsettled := [patch.name for patch in tree.commits(NEXT) if "\n+<<<<<<< " in patch.text]:
        raise PatchsetError(
            f"Conflict markers were committed in {', '.join(unsettled)}. Amend them in tree/.{INSTRUCTIONS}"
        )
    version = git(tree.FOLDER, "log", "-1", "--format=%s", NEXT).split()[-1]
    tree.export(NEXT)
    project = ROOT / "pyproject.toml"
    text = project.read_text(encoding="utf-8").replace(upstream.REQUIREMENT, f"transformers==={version}")
    project.write_text(text.replace(upstream.SHA256, upstream.digest_of(upstream.fetched(version))), encoding="utf-8")
    git(tree.FOLDER, "tag", "--force", tree.BASE, NEXT)
    git(tree.FOLDER, "tag", "--delete", NEXT)
    print(f"Pinned to {version}. Now run `make quality test prove`, and change the version in the README and docs/.")
