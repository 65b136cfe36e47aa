"""The pinned upstream release: finding it, and trusting it."""

import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path

from . import ROOT, PatchsetError


_project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
REQUIREMENT: str = next(r for r in _project["build-system"]["requires"] if r.startswith("transformers==="))
VERSION = REQUIREMENT.partition("===")[2]
SHA256: str = _project["tool"]["anydevice"]["upstream-sha256"]


def files_under(folder: Path) -> list[Path]:
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return sorted(paths, key=Path.as_posix)


def digest(files: Iterable[Path], root: Path) -> str:
    sha = hashlib.sha256()
    for path in files:
        sha.update(path.relative_to(root).as_posix().encode() + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return sha.hexdigest()


def folder(stock: Distribution) -> Path:
    return Path(str(stock.locate_file("transformers")))


def digest_of(stock: Distribution) -> str:
    return digest(files_under(folder(stock)), folder(stock))


def copy(stock: Distribution, destination: Path) -> None:
    if (found := digest_of(stock)) != SHA256:
        raise PatchsetError(
            f"{folder(stock)} is not the pinned upstream, transformers {VERSION}: its digest is {found}, "
            f"and pyproject.toml has {SHA256}."
        )
    copy_unchecked(stock, destination)


def copy_unchecked(stock: Distribution, destination: Path) -> None:
    shutil.copytree(folder(stock), destination, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def installed() -> Distribution:
    """Stock upstream, as an installer put it there for the build."""
    for candidate in importlib.metadata.distributions(name="transformers"):
        if candidate.version == VERSION:
            return candidate
    raise PatchsetError(f"The build needs stock upstream. Leave build isolation on, or install {REQUIREMENT} first.")


def fetched(version: str = VERSION) -> Distribution:
    """A stock release in a folder of its own, for `tree/` and for comparisons."""
    if not re.fullmatch(r"\d+(\.\w+)+", version):
        raise PatchsetError(f"{version!r} is not a version of transformers, such as {VERSION}.")
    target = ROOT / "build" / f"stock-{version}"
    if not target.exists():
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", target, f"transformers==={version}"]
        if subprocess.run([sys.executable, "-m", "pip", *map(str, install)]).returncode:
            raise PatchsetError(f"pip could not fetch transformers {version}.")
    return next(iter(importlib.metadata.distributions(name="transformers", path=[str(target)])))
