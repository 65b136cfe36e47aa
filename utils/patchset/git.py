"""Runs git the same way on every machine."""

import os
import subprocess
from pathlib import Path

from . import PatchsetError


def git(folder: Path, *args: str | Path, failure: str | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
        # Inside another repository's subfolder, `git apply` changes nothing and exits with 0.
        "GIT_CEILING_DIRECTORIES": str(folder.resolve().parent),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
    }
    identity = ["-c", "user.name=anydevice", "-c", "user.email=anydevice@example.invalid"]
    result = subprocess.run(["git", *identity, *args], cwd=folder, env=environment, capture_output=True)
    if result.returncode:
        raise PatchsetError(f"{failure or f'git {args[0]} failed in {folder}'}:\n{result.stderr.decode().strip()}")
    return result.stdout.decode()
