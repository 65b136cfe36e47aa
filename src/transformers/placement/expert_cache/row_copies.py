"""Copies rows that the GPU has chosen. No operation of torch's reads nothing where there is nothing to copy."""

import functools

import torch
from torch import Tensor

from ..refusals import No, first_line


WRONG_RESULT = No("Triton's kernel gave a wrong result", "Install the Triton that came with your torch")


def copy_rows(source: Tensor, rows: Tensor, destination: Tensor, places: Tensor) -> None:
    """`destination[places] = source[rows]`, but for negative rows. With `rows` on a GPU, the host does not wait."""
    if rows.is_cpu:
        copy_rows_from_the_host(source, rows, destination, places)
    else:
        torch.ops.transformers.copy_rows(source, rows, destination, places)


def copy_rows_from_the_host(source: Tensor, rows: Tensor, destination: Tensor, places: Tensor) -> None:
    """It is also the kernel's twin, which simulated GPUs run."""
    for row, place in zip(rows.tolist(), places.tolist()):
        if row >= 0:
            destination[place].copy_(source[row], non_blocking=True)


@functools.cache
def kernel_obstacle(gpu: torch.device) -> No | None:
    """Why the kernel cannot be used on `gpu`, as a trial shows, or None."""
    source = torch.arange(6, device=gpu).view(3, 2)
    destination = torch.zeros_like(source)
    try:
        copy_rows(source, torch.tensor([2, -1], device=gpu), destination, torch.arange(2, device=gpu))
    except ImportError:
        return No("Triton is not installed", "Install Triton, with `pip install triton`")
    except Exception as error:  # Triton needs a C compiler, and a GPU that it knows
        reason = f"Triton failed with {type(error).__name__}: {first_line(error)}"
        return No(reason, "Install a C compiler, and the Triton that came with your torch")
    return None if destination.tolist() == [[4, 5], [0, 0], [0, 0]] else WRONG_RESULT


def _copy_rows_with_triton(source: Tensor, rows: Tensor, destination: Tensor, places: Tensor) -> None:
    from .triton_kernel import launch

    with torch.cuda.device(destination.device):
        launch(source, rows, destination, places)


_library = torch.library.Library("transformers", "FRAGMENT")
_library.define("copy_rows(Tensor source, Tensor rows, Tensor(a!) destination, Tensor places) -> ()")
_library.impl("copy_rows", copy_rows_from_the_host, "CPU")
_library.impl("copy_rows", _copy_rows_with_triton, "CUDA")
