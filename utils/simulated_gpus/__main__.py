"""Runs a Python script, unchanged, on simulated GPUs."""

import argparse
import runpy
import sys
from pathlib import Path

from . import install


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m simulated_gpus", description=__doc__)
    parser.add_argument("--memory-gib", type=float, default=16, help="memory of each GPU (default: 16)")
    parser.add_argument("count", type=int, help="number of GPUs")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"the number of GPUs must be 1 or more, not {options.count}")
    if not options.script.is_file():
        parser.error(f"there is no script at {options.script}")
    install(options.count, memory=int(options.memory_gib * 2**30))
    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.resolve().parent))
    runpy.run_path(str(options.script), run_name="__main__")
