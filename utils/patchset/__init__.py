"""Turns pinned upstream, `src/` and `patches/` into a package or into `tree/`, and `tree/` back into patches."""

from pathlib import Path


ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path("src", "transformers")


class PatchsetError(SystemExit):
    """Ends a build or a command with its message, and no traceback."""
