"""Whether two runs of a step gave the same numbers, within rounding."""

from collections import defaultdict
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


# Larger numbers stand for infinity, as in masked logits.
LARGEST_ORDINARY_NUMBER = 1e30


def static_cache_tolerance(dtype: torch.dtype) -> float:
    """Between a plain step and one on the static cache, since attention over a longer cache rounds differently."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16  # TF32 has its 10 bits
    return max(torch.finfo(dtype).eps ** 0.5, 1e-3)


def replay_tolerance(dtype: torch.dtype) -> float:
    """Between a real step on the static cache and its replay, since a kernel may sum in any order."""
    return max(torch.finfo(dtype).eps / 2, 1e-5)


def is_close(actual: dict[str, Any], expected: dict[str, Any], tolerance: float) -> bool:
    """Compares each tensor by the relative norm of its difference. A tolerance of 0 asks for equal numbers."""
    actual_tensors = _tensors_in(actual)
    expected_tensors = _tensors_in(expected)
    if _shapes_and_dtypes(actual_tensors) != _shapes_and_dtypes(expected_tensors):
        return False
    # The host waits once for each GPU, and not for each layer's keys.
    verdicts_by_device = defaultdict(list)
    for ours, theirs in zip(actual_tensors, expected_tensors):
        verdicts_by_device[ours.device].append(_is_tensor_close(ours, theirs, tolerance))
    return all(torch.stack(verdicts).all() for verdicts in verdicts_by_device.values())


def _tensors_in(outputs: dict[str, Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(outputs) if leaf is not None]


def _shapes_and_dtypes(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _is_tensor_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> torch.Tensor:
    expected = expected.to(actual.device)
    is_equal = (actual == expected).all()
    if tolerance == 0:
        return is_equal
    actual = actual.float()
    expected = expected.float()
    # An infinity is left out where both have it, and counts as an error where only one does.
    is_ordinary = expected.abs() < LARGEST_ORDINARY_NUMBER
    counts = is_ordinary | (actual != expected)
    error = (actual - expected).where(counts, 0).norm()
    scale = expected.where(is_ordinary, 0).norm()
    return is_equal | (error <= tolerance * scale)
