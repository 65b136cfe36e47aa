"""The page of the docs that lists the patches, from their headers."""

from . import ROOT
from .series import Patch


PAGE = ROOT / "docs" / "patch-list.md"


def render(patches: list[Patch]) -> str:
    lines = [
        "# The patches",
        "",
        "`make patches` writes this page from the patches' headers. Together they add "
        f"{sum(patch.added_lines for patch in patches):,} lines to upstream's files, and remove "
        f"{sum(patch.removed_lines for patch in patches):,}. The fork's own remove "
        f"{sum(patch.removed_lines for patch in patches if patch.is_fork_only):,} of those.",
        "",
        "| Patch | Why | Lines added | Forwarded |",
        "|---|---|---|---|",
    ]
    for patch in patches:
        reason, status = " ".join(patch.reason.split()).replace("|", r"\|"), " ".join(patch.trailers("Forwarded"))
        for url in patch.trailers("Report"):
            reason += f" ([report]({url}))"
        lines.append(f"| [{patch.subject}](../patches/{patch.name}) | {reason} | {patch.added_lines} | {status} |")
    return "\n".join(lines) + "\n"
