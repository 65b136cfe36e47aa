"""What goes into the wheel."""

import re
import shutil
from collections import defaultdict
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from . import PACKAGE, ROOT, PatchsetError, series, upstream
from .git import git


# The oldest that the tests run with, in place of upstream's own floors
FLOORS = {"accelerate": "1.16.0", "torch": "2.11.0", "peft": "0.22.0"}
CHANGE_NOTICE = b"# Changed by anydevice: see the patches/ folder of its repository.\n"


def our_modules() -> list[Path]:
    return [path.relative_to(ROOT) for path in upstream.files_under(ROOT / PACKAGE)]


def version() -> str:
    """Differs with the content, because pip keeps an installed build whose version is unchanged."""
    sources = [*upstream.files_under(series.FOLDER), *(ROOT / path for path in our_modules())]
    # The letter keeps a hash of digits alone from being read as a number.
    return f"{upstream.VERSION}+anydevice.h{upstream.digest(sources, ROOT)[:10]}"


def _with_floor(requirement: str) -> str:
    name = re.split(r"[^\w-]", requirement)[0]
    return f"{name}>={FLOORS[name]}{''.join(requirement.partition(';')[1:])}" if name in FLOORS else requirement


def requirements(stock: Distribution) -> dict[str, Any]:
    """Upstream's requirements, extras and commands, as arguments of `setup()`."""
    scripts = defaultdict(list)
    for entry in stock.entry_points:
        scripts[entry.group].append(f"{entry.name} = {entry.value}")
    return {
        "python_requires": stock.metadata["Requires-Python"],
        # Each requirement of an extra carries its `extra == ...` marker.
        "install_requires": [_with_floor(requirement) for requirement in stock.requires or ()],
        "extras_require": {extra: [] for extra in stock.metadata.get_all("Provides-Extra", [])},
        "entry_points": dict(scripts),
    }


def assemble(stock: Distribution, folder: Path) -> Path:
    """Writes the whole package under the empty `folder`, and returns its path."""
    patches = series.read()
    upstream.copy(stock, folder / PACKAGE)
    for patch in patches:
        git(folder, "apply", patch.path, failure=f"patches/{patch.name} does not apply to {upstream.VERSION}")
    for file in {file for patch in patches for file in patch.files}:
        (folder / file).write_bytes(CHANGE_NOTICE + (folder / file).read_bytes())
    for module in our_modules():
        if (folder / module).exists():
            raise PatchsetError(f"{module} would replace a file of upstream's. Change that file with a patch.")
        (folder / module).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / module, folder / module)
    (folder / PACKAGE / "LICENSE").write_text(stock.read_text("licenses/LICENSE") or "", encoding="utf-8")
    return folder / PACKAGE
