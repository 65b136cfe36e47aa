"""Fetches a source distribution, for the tests that it holds."""

import subprocess
import sys
import tarfile
from pathlib import Path

from patchset import ROOT


def unpacked(name: str, version: str) -> Path:
    folder = ROOT / "build" / f"{name}-{version}"
    if not folder.exists():
        download = ["download", "--quiet", "--no-deps", f"--no-binary={name}", "--dest", str(folder.parent)]
        subprocess.run([sys.executable, "-m", "pip", *download, f"{name}==={version}"], check=True)
        with tarfile.open(f"{folder}.tar.gz") as archive:
            archive.extractall(folder.parent, filter="data")
    return folder
