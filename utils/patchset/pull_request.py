"""Writes one patch for upstream, with those that it needs, as a mailbox for `git am -3` and a draft description."""

import tempfile
from pathlib import Path

from . import PACKAGE, ROOT, PatchsetError, imports, series, subset, upstream, upstream_tests
from .git import git
from .series import Patch


OUTPUT = ROOT / "build" / "pr"
MOST_COMMITS, MOST_ADDED_LINES, FEWEST_PATCHES = 3, 200, 20


def problems(patches: list[Patch]) -> list[str]:
    """What keeps the patches for upstream from being small pull requests."""
    found = []
    fixes = [patch for patch in patches if not patch.is_fork_only]
    for patch in fixes:
        commits = [*series.dependencies(patch), patch]
        own = upstream_tests.problems(patch)
        if len(commits) > MOST_COMMITS:
            own.append(f"takes {len(commits)} commits as a pull request, and may take {MOST_COMMITS}")
        if (added := sum(each.added_lines for each in commits)) > MOST_ADDED_LINES:
            own.append(f"adds {added} lines as a pull request, and may add {MOST_ADDED_LINES}")
        if "\nnew file mode" in patch.text:
            own.append("adds a module")
        else:
            own += [f"needs our module {module}" for module in _modules_of(patch, commits)]
        found += [f"{patch.name} {problem}. Mend that, or mark it `Forwarded: not-needed`." for problem in own]
    if len(fixes) < FEWEST_PATCHES:
        found.append(f"{len(fixes)} patches are for upstream, and there should be {FEWEST_PATCHES}.")
    return found


def _modules_of(patch: Patch, commits: list[Patch]) -> list[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subset.write(patch.files, commits, Path(folder))
        texts = ((Path(file), Path(folder, file).read_text(encoding="utf-8")) for file in patch.files)
        return imports.needed_by(texts)[:1]


def _appending(file: str, text: str) -> str:
    """
    git puts a hunk without context at the end of its file, unless it starts at line 0 or 1. Without a `diff --git`
    line, it also creates the file where there is none.
    """
    lines = ["", "", *text.splitlines()]
    return f"--- a/{file}\n+++ b/{file}\n@@ -2,0 +3,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)


def _reports(patch: Patch) -> list[str]:
    return [f"Reported in {url}" for url in patch.trailers("Report")]


def _mail(patch: Patch, earlier: list[Patch], folder: Path) -> str:
    subset.write(patch.files, [*earlier, patch], folder)
    git(folder, "commit", "--all", "--message", "\n\n".join([patch.subject, patch.reason, *_reports(patch)]))
    # With the ids of upstream's files, which `git am -3` needs once they have changed.
    mail = git(folder, "format-patch", "--stdout", "--full-index", "--no-signature", "-1")
    return mail + "".join(_appending(*each) for each in upstream_tests.additions(patch).items()) + "\n"


def _description(patch: Patch, dependencies: list[Patch], changes: str) -> str:
    tests = " ".join(map(upstream_tests.exported, patch.trailers("Test")))
    sections = [
        f"# {patch.subject}",
        f"```python\n{upstream_tests.script(patch)}```",
        f"This fails on transformers {upstream.VERSION}. {' '.join(patch.reason.split())}",
        *_reports(patch),
        f"```\n{changes}```",
        f"```bash\nRUN_SLOW=1 pytest {tests}\n```",
    ]
    if dependencies:
        sections.append("It builds on the commits before it:\n\n" + "\n".join(f"- {p.subject}" for p in dependencies))
    return "\n\n".join(sections) + "\n"


def write(name: str) -> None:
    patch = series.find(name)
    if patch.is_fork_only:
        raise PatchsetError(f"{patch.name} is the fork's own (Forwarded: {patch.trailers('Forwarded')[0]}).")
    commits = [*series.dependencies(patch), patch]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subset.write([file for each in commits for file in each.files], [], folder)
        git(folder, "init")
        git(folder, "add", "--all")
        git(folder, "commit", "--message", "upstream")
        mailbox = "".join(_mail(each, commits[:index], folder) for index, each in enumerate(commits))
        changes = git(folder, "diff", "--stat=119", "HEAD~", "--", PACKAGE)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    stem = patch.path.stem
    (OUTPUT / f"{stem}.mbox").write_bytes(mailbox.encode())
    (OUTPUT / f"{stem}.md").write_text(_description(patch, commits[:-1], changes), encoding="utf-8")
    print(f"Wrote {(OUTPUT / stem).relative_to(ROOT)}.mbox and .md. Apply the first to upstream with `git am -3`.")
