"""Runs on real GPUs what has only run on simulated ones, and writes one page that is safe to share."""

import getpass
import importlib.metadata
import os
import platform
import re
import socket
import subprocess
import sys
from pathlib import Path

import torch

from patchset import ROOT


REPORT = ROOT / "gpu-report.md"
PYTEST = ["-m", "pytest", "-q", "--tb=no", "-rfEs", "--disable-warnings"]
RULE_TESTS = "tests/simulator/test_cuda_rules.py"
SHORT_BENCHMARK = ["--parts", "overhead", "overlap", "checkpoints", "--repeats=2", "--tokens=48", "--dtype=float16"]
STEPS = {
    "The simulator's rules against the hardware": [*PYTEST, "--tb=short", RULE_TESTS],
    "The slow suite": [*PYTEST, f"--ignore={RULE_TESTS}", "--ignore=tests/tooling"],
    "A short benchmark": ["benchmarks/drafts.py", *SHORT_BENCHMARK],
}


def scrubbed(text: str) -> str:
    """Without addresses, absolute paths, and the names of this machine and its user."""
    text = re.sub(r"\w+://\S+", "<url>", text.replace(f"{ROOT}{os.sep}", ""))
    text = re.sub(r"(?<![\w.>])(?:~|\.\.|[A-Z]:)?[/\\][\w.@-]+[/\\][^\s'\":,)]*", "<path>", text)
    host = socket.gethostname()
    for name in (host, host.partition(".")[0], getpass.getuser()):
        text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text)
    return text


def machine() -> str:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    rows = {f"GPU {index}": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for index, gpu in enumerate(gpus)}
    rows |= {"Python": platform.python_version(), "CUDA": str(torch.version.cuda)}
    rows |= {name: importlib.metadata.version(name) for name in ("torch", "accelerate", "transformers")}
    return "| Part | What |\n|---|---|\n" + "\n".join(f"| {name} | {value} |" for name, value in rows.items())


def write_report(steps: dict[str, list[str]], destination: Path) -> bool:
    """Returns whether all steps passed. With one GPU, the tests that need more are listed as skipped."""
    sections, codes = ["# GPU report", machine()], []
    for title, arguments in steps.items():
        print(f"{title}...", flush=True)
        result = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=os.environ | {"RUN_SLOW": "1"}, capture_output=True, text=True
        )
        codes.append(result.returncode)
        output = (result.stdout + result.stderr[-2000:] * bool(result.returncode)).strip()
        sections += [f"## {title}: {'failed' if result.returncode else 'passed'}", f"````\n{scrubbed(output)}\n````"]
        destination.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return not any(codes)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"This needs a real GPU, and torch {torch.__version__} finds none. `make test` simulates them.")
    passed = write_report(STEPS, REPORT)
    print(f"Wrote {REPORT.name}.")
    sys.exit(int(not passed))
