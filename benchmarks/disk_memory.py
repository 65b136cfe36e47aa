"""
Loads, runs, casts and saves a model on "disk" that is several times larger than a cap on the process's own memory.

Own memory is Linux's `RssAnon`: what no file backs. `RLIMIT_DATA` would count a private mapping whole.
"""

import argparse
import ctypes
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from transformers import AutoConfig, AutoModelForCausalLM, logging


SIZES = {"vocab_size": 256, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8}
# Mixtral's experts are fused while loading, so they are written anew. Llama's weights are mapped as they are.
KINDS = {"llama": {"intermediate_size": 2048}, "mixtral": {"intermediate_size": 256, "num_local_experts": 8}}
CAP = 0.15  # of the checkpoint
M_MMAP_THRESHOLD = -3


def own_memory() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_during(work: Callable[[], Any]) -> int:
    """Sampled each millisecond."""
    samples, is_done = [], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.001):
            samples.append(own_memory())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        is_done.set()
        sampler.join()
    return max([*samples, own_memory()])


def write_checkpoint(kind: str, layers: int, folder: str) -> None:
    logging.disable_progress_bar()
    config = AutoConfig.for_model(kind, num_hidden_layers=layers, **SIZES, **KINDS[kind])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def peaks(folder: str) -> dict[str, int]:
    """By step, how far own memory rose above where it was at the start."""
    device_map = {"": 0 if torch.cuda.is_available() else "cpu", "model.layers": "disk"}
    models = []
    steps: dict[str, Callable[[], Any]] = {
        "load": lambda: models.append(AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)),
        "generate": lambda: models[0].generate(torch.tensor([[5, 9]]), max_new_tokens=2),
        "cast": lambda: models[0].bfloat16(),
        "save": lambda: models[0].save_pretrained(f"{folder}/copy", max_shard_size="16MB"),
    }
    start = own_memory()
    return {name: peak_during(step) - start for name, step in steps.items()}


def measure(kind: str, layers: int) -> tuple[int, dict[str, int]]:
    """The checkpoint's bytes, and the peaks. Another process builds it."""
    with tempfile.TemporaryDirectory() as folder:
        writer = get_context("fork").Process(target=write_checkpoint, args=(kind, layers, folder))
        writer.start()
        writer.join()
        return sum(path.stat().st_size for path in Path(folder).iterdir()), peaks(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=96, help="of 16 MiB each")
    layers = parser.parse_args().layers
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)  # or freed tensors would stay in the heap, and count
    is_over = False
    for kind in KINDS:
        measure(kind, 1)  # imports
        size, by_step = measure(kind, layers)
        shares = ", ".join(f"{step} {peak / size:.3f}" for step, peak in by_step.items())
        print(f"{kind}, {size / 2**20:,.0f} MiB on disk. Own memory over that, with a cap of {CAP}: {shares}")
        is_over |= max(by_step.values()) > CAP * size
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
