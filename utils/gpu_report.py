"""Runs the doctor and the tests on real GPUs, and writes one page that is safe to share."""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import gpu_aliases
import torch

from patchset import ROOT
from transformers.cli.doctor import TIME_LIMIT
from transformers.doctor.privacy import scrubbed
from transformers.doctor.report import Report, examine


REPORT = ROOT / "gpu-report.md"
PYTEST = ["-m", "pytest", "-q", "--tb=line", "-rfEs", "--disable-warnings"]
# In parallel, with one thread each: the models are tiny, and the time goes into Python.
PARALLEL = [*PYTEST, "--numprocesses=auto", "--maxprocesses=8"]
BENCHMARK = ["benchmarks/drafts.py", "--repeats=2", "--tokens=48", "--parts"]
REPLAY_TESTS, GPU_TESTS = "tests/generation/test_replay.py", "tests/hardware"
MEMORY_RULES = ["tests/simulator/test_host_memory.py", "tests/simulator/test_allocator.py"]


class Part(NamedTuple):
    title: str
    arguments: list[str]
    takes_aliases: bool = False  # which would spoil a timing or a test of streams


PARTS = {
    "rules": Part("The simulator's rules", [*PYTEST, "tests/simulator/test_cuda_rules.py"], True),
    "graphs": Part("The rules of graphs", [*PYTEST, "tests/simulator/test_graph_rules.py"], True),
    "hardware": Part("What only hardware shows", [*PYTEST, GPU_TESTS, *MEMORY_RULES]),
    "replay": Part("Replay", [*PARALLEL, REPLAY_TESTS], True),
    "generation": Part("Generation", [*PARALLEL, "tests/generation", f"--ignore={REPLAY_TESTS}"], True),
    "placement": Part("Placement", [*PARALLEL, "tests/placement"], True),
    "rest": Part(
        "The other tests",
        [
            *PARALLEL,
            *(f"tests/{name}" for name in ("models", "pipelines", "planning", "quantization", "parity", "upstream")),
        ],
        True,
    ),
    "ranks": Part("Several processes", [*PYTEST, "tests/distributed"]),
    "overhead": Part("The loop's overhead", [*BENCHMARK, "overhead"]),
    "speed": Part("Replay at real shapes", [*BENCHMARK, "replay"]),
    "compiled": Part("Replay against compiled stock", [*BENCHMARK, "compiled"]),
    "experts": Part("Experts in RAM", [*BENCHMARK, "experts"]),
    "dense": Part("Half of a dense model in RAM", [*BENCHMARK, "dense"]),
    "quantized": Part("4-bit experts and blocks in RAM", [*BENCHMARK, "quantized"]),
    "cached": Part("A cache of experts, against whole layers", [*BENCHMARK, "cached"]),
}


def verdict(result: subprocess.CompletedProcess[str]) -> str:
    """With pytest's counts, since a run that skips most of its tests has not shown much."""
    last_line = result.stdout.strip().rpartition("\n")[2]
    counts = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|errors?)\b", last_line))
    return f"FAILED ({counts or f'exit code {result.returncode}'})" if result.returncode else counts or "done"


def write_report(findings: Report, parts: list[Part], destination: Path, aliases: dict[str, str]) -> bool:
    """Returns whether nothing failed. `aliases` is the environment that shows one GPU as several, or empty."""
    sections, codes = ["# GPU report", str(findings)], []
    for part in parts:
        print(f"{part.title}...", flush=True)
        start, extra = time.monotonic(), aliases if part.takes_aliases else {}
        threads = {"OMP_NUM_THREADS": "1"} if "pytest" in part.arguments else {}
        environment = os.environ | {"RUN_SLOW": "1"} | threads | extra
        result = subprocess.run(
            [sys.executable, *part.arguments], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        codes.append(result.returncode)
        output = (result.stdout + result.stderr[-2000:] * bool(result.returncode)).strip()
        output = output.replace(f"{ROOT}{os.sep}", "")  # paths in the repository may stay
        how = f"{time.monotonic() - start:.0f} s" + ", on one GPU under four aliases: no races, no real link" * bool(
            extra
        )
        sections += [f"## {part.title}: {verdict(result)}", f"{how}.", f"````\n{scrubbed(output)}\n````"]
        destination.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return findings.passed and not any(codes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=REPORT)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"This needs a real GPU, and torch {torch.__version__} finds none. `make test` simulates them.")
    aliases = gpu_aliases.environment() if torch.cuda.device_count() == 1 else {}
    print("The doctor...", flush=True)
    passed = write_report(examine(TIME_LIMIT), [PARTS[name] for name in options.parts], options.output, aliases)
    print(f"Wrote {options.output.name}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
