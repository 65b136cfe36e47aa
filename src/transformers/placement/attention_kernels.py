"""Whether SDPA on CUDA gets a fused kernel, or the math kernel, which alone holds the scores."""

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes


HALF = (torch.float16, torch.bfloat16)
PROBE_LENGTH = 8


def fuses_grouped_queries(dtype: torch.dtype, head_dim: int) -> bool:
    """With fewer key heads than query heads and no mask, on every GPU of the machine."""
    return all(_fuses(gpu, dtype, head_dim, is_grouped=True, has_mask=False) for gpu in _one_gpu_of_each_kind())


def is_fused(dtype: torch.dtype, head_dim: int, has_mask: bool) -> bool:
    """With as many key heads as query heads, on every GPU of the machine."""
    return all(_fuses(gpu, dtype, head_dim, is_grouped=False, has_mask=has_mask) for gpu in _one_gpu_of_each_kind())


def batch_needs_repeated_keys(query: torch.Tensor) -> bool:
    """A padded batch repeats its keys, and so is fused. One that happens to need no padding should fit as well."""
    if torch.compiler.is_compiling() or query.shape[0] == 1 or query.shape[2] == 1 or not query.is_cuda:
        return False
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    return not _fuses(query.device, dtype, query.shape[-1], is_grouped=True, has_mask=False)


def _one_gpu_of_each_kind() -> list[torch.device | None]:
    """To ask a GPU takes memory for a context on it, so the current one stands for its kind."""
    if not torch.cuda.is_available():
        return [None]
    indices = [*range(torch.cuda.device_count()), torch.cuda.current_device()]
    by_kind = {torch.cuda.get_device_capability(index): index for index in indices}
    return [torch.device("cuda", index) for index in by_kind.values()]


def _fuses(gpu: torch.device | None, dtype: torch.dtype, head_dim: int, is_grouped: bool, has_mask: bool) -> bool:
    """An enabled kernel need not be the chosen one: that depends on the GPU, torch's build and its cuDNN."""
    if gpu is not None:
        try:
            return _chosen_kernel(gpu, dtype, head_dim, is_grouped, has_mask) not in (
                SDPBackend.MATH,
                SDPBackend.ERROR,
            )
        except (RuntimeError, AssertionError):  # the GPU is full, or torch cannot open it
            pass
    return _fuses_on_ampere(dtype, head_dim, is_grouped, has_mask)


def _chosen_kernel(
    gpu: torch.device, dtype: torch.dtype, head_dim: int, is_grouped: bool, has_mask: bool
) -> SDPBackend:
    # The planner asks from inside a mode that counts allocations.
    with _disable_current_modes(), torch.cuda.device(gpu):
        query = torch.empty(1, 2, PROBE_LENGTH, head_dim, dtype=dtype, device=gpu)
        key = query[:, :1] if is_grouped else query
        mask = query.new_empty(1, 1, PROBE_LENGTH, PROBE_LENGTH) if has_mask else None
        choice = torch._fused_sdp_choice(query, key, key, mask, is_causal=not has_mask, enable_gqa=is_grouped)
    return SDPBackend(choice)


def _fuses_on_ampere(dtype: torch.dtype, head_dim: int, is_grouped: bool, has_mask: bool) -> bool:
    """For a plan with no GPU to ask. As on most GPUs, the math kernel comes before cuDNN's."""
    suits_flash = dtype in HALF and head_dim <= 256 and not has_mask
    suits_efficient = dtype in (*HALF, torch.float32) and head_dim * dtype.itemsize % 16 == 0 and not is_grouped
    return (cuda.flash_sdp_enabled() and suits_flash) or (cuda.mem_efficient_sdp_enabled() and suits_efficient)
