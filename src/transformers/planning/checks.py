"""
Tries each fast path on this machine, once in a process, before a plan relies on it.

A fault in a kernel ends all use of a GPU in the process. So no kernel runs here over an address that the driver has
not vouched for, and the graph uses no cuBLAS workspace, which torch could free under another graph.
"""

import functools
import time
from collections.abc import Callable

import torch
from torch.nn.functional import linear

from ..generation.decoding.graphs.capture import CapturedStep
from ..placement import cpu_linear, cpu_packs
from ..placement.expert_cache.row_copies import kernel_obstacle
from ..placement.offload.pages import mapped_copy
from ..placement.offload.pinning import ALLOW_LOCKING
from ..placement.refusals import ASK_THE_DOCTOR, NO_CURE_NEEDED, No, first_line


VALUES = 4096
# Of the CPU's trial. oneDNN must save this share of a block's time, and lose no more than that on one token.
WEIGHT_SHAPE = (4096, 2048)
LEAST_GAIN = 0.15
REPEATS = 3


@functools.cache
def against_pinning(gpu: torch.device) -> No | None:
    known = torch.arange(VALUES, device="cpu")
    try:
        pinned = mapped_copy(known, gpu)
        # A copy reports a bad address as an error, where a kernel would fault.
        is_right = torch.equal(pinned.cpu(), known) and torch.equal((pinned + 1).cpu(), known + 1)
    except (RuntimeError, OSError, AttributeError) as error:  # the last for a driver that lacks the function
        return No(f"RAM could not be locked for the GPU ({first_line(error)})", ALLOW_LOCKING)
    return None if is_right else No("the GPU read wrong values from locked RAM", ASK_THE_DOCTOR)


@functools.cache
def against_replay(gpu: torch.device) -> No | None:
    known = torch.arange(VALUES, dtype=torch.float32, device="cpu")
    try:
        with torch.inference_mode(False):
            values = torch.zeros(VALUES, dtype=torch.float32, device=gpu)
            step = CapturedStep(lambda: values * 2 + 1, [gpu])
            values.copy_(known)
            step.play()
            is_right = torch.equal(step.outputs.cpu(), known * 2 + 1)
    except RuntimeError as error:
        return No(f"a small graph could not be captured ({first_line(error)})", ASK_THE_DOCTOR)
    return None if is_right else No("a small graph gave a wrong result", ASK_THE_DOCTOR)


def against_expert_cache(gpu: torch.device) -> No | None:
    """Without its kernel, a cache would wait in each layer, and rule out replay."""
    return kernel_obstacle(gpu)


@functools.cache
def against_cpu_kernel() -> No | None:
    # Small whole numbers, so that each kernel's sum is exact
    generator = torch.Generator("cpu").manual_seed(0)
    weight = torch.randint(8, WEIGHT_SHAPE, generator=generator, dtype=torch.float32, device="cpu")
    block = weight[: cpu_packs.TYPICAL_TOKENS].clone()
    try:
        with torch.autocast("cpu", enabled=False):
            results = [cpu_packs.onednn_linear(block, each) for each in (weight, cpu_packs.packed(weight))]
            is_right = all(torch.equal(result, linear(block, weight)) for result in results)
    except (RuntimeError, AttributeError) as error:
        return No(f"oneDNN failed ({first_line(error)})", "Install a build of torch that has it")
    if not is_right:
        return No("oneDNN gave a wrong result", ASK_THE_DOCTOR)
    if cpu_linear.mkl_is_known_to_be_slow():
        return None
    if _time_ratio(block, weight) > 1 - LEAST_GAIN or _time_ratio(block[:1], weight) > 1 + LEAST_GAIN:
        return No("torch's own kernel is as fast on this CPU", NO_CURE_NEEDED)
    return None


def _time_ratio(states: torch.Tensor, weight: torch.Tensor) -> float:
    """oneDNN's best time over that of torch's own kernel."""
    kernels: list[Callable[..., torch.Tensor]] = [cpu_packs.onednn_linear, linear]
    best = [float("inf")] * len(kernels)
    for _ in range(REPEATS):
        for index, kernel in enumerate(kernels):
            began = time.perf_counter()
            kernel(states, weight)
            best[index] = min(best[index], time.perf_counter() - began)
    return best[0] / best[1]
