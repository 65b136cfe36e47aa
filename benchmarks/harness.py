"""Stock and ours, each in a worker process of its own, taking turns."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from patchset import upstream


Row = tuple[str, str, str, str, str]


class Harness(ExitStack):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        launcher = ["-m", "simulated_gpus", "1"] * options.small
        self.workers = {package: self.start(package, options.devices, *launcher) for package in ("stock", "ours")}

    def start(self, package: str, devices: list[str], *launcher: str) -> subprocess.Popen:
        checkpoints = None if self.options.random_weights else self.options.checkpoints
        setup = json.dumps({"devices": devices, "checkpoints": checkpoints, "dtype": self.options.dtype})
        stock = [str(upstream.folder(upstream.fetched()).parent)] if package == "stock" else []
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([*stock, os.environ["PYTHONPATH"]])}
        command = [sys.executable, *launcher, str(Path(__file__).with_name("worker.py")), setup]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.enter_context(subprocess.Popen(command, env=environment, **pipes))

    def ask(self, worker: Any, name: str, **arguments: Any) -> dict[str, Any]:
        print(json.dumps([name, arguments]), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline() or sys.exit(f"The worker failed in {name} {arguments}."))

    def interleaved(
        self, name: str, variants: dict[str, Any], repeats: int, **arguments: Any
    ) -> dict[str, list[dict]]:
        """A variant runs on stock if its name starts so. Its value is the draft's settings."""
        runs: dict[str, list[dict]] = {variant: [] for variant in variants}
        for repeat in range(repeats):
            for variant in list(variants)[:: -1 if repeat % 2 else 1]:
                worker = self.workers["stock" if variant.startswith("stock") else "ours"]
                runs[variant].append(self.ask(worker, name, settings=variants[variant], **arguments))
        if len({json.dumps(run["tokens"]) for each in runs.values() for run in each}) > 1:
            print(f"The variants gave different tokens in {name} {arguments}.", file=sys.stderr)
        return runs
