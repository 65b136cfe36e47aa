"""Describes the software and the hardware, with nothing that names the machine."""

import importlib.metadata
import os
import platform
import re
from collections import defaultdict
from pathlib import Path

import torch

from ..placement.device_maps import ACCELERATE
from ..utils import is_accelerate_available
from .privacy import scrubbed


def describe_machine() -> dict[str, str]:
    return {
        "transformers": _version("transformers"),
        "torch": f"{torch.__version__}, {_gpu_runtime()}",
        "accelerate": _version("accelerate"),
        "Python": platform.python_version(),
        "OS": f"{platform.system()} {scrubbed(platform.release())}, {platform.machine()}",
        "CPU": f"{_cpu_name()}, usable cores: {usable_cores()}",
        **(_gpus() or {"GPU": "none that torch can use by CUDA or ROCm"}),
    }


def gpu_count() -> int:
    """With a broken driver, torch may count GPUs that it cannot use."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_accelerate() -> bool:
    """Whether it is there, and new enough for a device map."""
    return is_accelerate_available(ACCELERATE.partition(">=")[2])


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _gpu_runtime() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    if not torch.version.cuda:
        return "built without CUDA or ROCm"
    driver = _found_in("/proc/driver/nvidia/version", r"NVRM version:.*?\s(\d+\.[\d.]+)\s")
    return f"CUDA {torch.version.cuda}" + (f", driver {driver}" if driver else "")


def _cpu_name() -> str:
    return _found_in("/proc/cpuinfo", r"model name\s*: (.+)") or platform.processor() or platform.machine()


def _gpus() -> dict[str, str]:
    """Equal ones share a row."""
    indices_by_kind = defaultdict(list)
    for index in range(gpu_count()):
        gpu = torch.cuda.get_device_properties(index)
        kind = f"{gpu.name}, {gpu.total_memory / 2**30:.3g} GiB, capability {gpu.major}.{gpu.minor}"
        indices_by_kind[kind].append(str(index))
    return {f"GPU {', '.join(indices)}": kind for kind, indices in indices_by_kind.items()}


def _found_in(file: str, pattern: str) -> str | None:
    """The pattern's group, if this system has the file."""
    try:
        match = re.search(pattern, Path(file).read_text(errors="replace"))
    except OSError:
        return None
    return match[1] if match else None
