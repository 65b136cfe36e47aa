"""Begins and ends the capture of one CUDA graph, and works around what torch leaves behind."""

import functools
import gc
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from torch.cuda import _POOL_HANDLE


# Later versions release the pool of a spoilt capture by themselves.
LEAKS_SPOILT_POOLS = torch.__version__ < "2.14"


@functools.cache
def capture_stream(callers_stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """The default stream cannot be captured. Torch has only a few others, so all captures use the same one."""
    return torch.cuda.Stream(callers_stream.device)


@contextmanager
def capture_settings() -> Iterator[None]:
    """Puts torch and Python into the state that a capture needs."""
    with ExitStack() as restore:
        # Outside inference mode, tensors count their changes.
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.no_grad())
        # A cached cast would be freed under the graph.
        restore.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # To free an old graph is an error during a capture.
        if gc.isenabled():
            restore.callback(gc.enable)
            gc.disable()
        # A capture can neither use torch's cached memory nor free it, and the pools of dead graphs count as such.
        torch.cuda.empty_cache()
        yield


def begin_capture(graph: torch.cuda.CUDAGraph, pool: "_POOL_HANDLE") -> None:
    """Captures the current stream. Other threads may go on using the GPU."""
    graph.capture_begin(pool, capture_error_mode="thread_local")


def end_capture(graph: torch.cuda.CUDAGraph, gpu: torch.device, pool: "_POOL_HANDLE") -> None:
    """If the capture was spoilt, this releases its pool and raises."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a stretch may hold views alone
            graph.capture_end()
    except RuntimeError:
        if LEAKS_SPOILT_POOLS and not _holds_pool(graph):
            with suppress(RuntimeError):  # some versions have done this much
                torch._C._cuda_endAllocateToPool(gpu.index, pool)
            torch._C._cuda_releasePool(gpu.index, pool)
        raise


def reset_streams(streams: dict[torch.device, torch.cuda.Stream]) -> None:
    """
    Captures and drops an empty graph on each stream, which makes torch forget that stream's cuBLAS workspace.

    A workspace lies in the pool of the first capture that needs it, and would be freed with that pool under all later
    graphs of the stream. This way each captured step allocates its own, which lasts as long as its graphs.
    It also makes the GPU's random generator usable again after a spoilt capture.
    """
    for gpu, stream in streams.items():
        with torch.cuda.device(gpu), torch.cuda.stream(stream):
            graph = torch.cuda.CUDAGraph()
            pool = torch.cuda.graph_pool_handle()
            begin_capture(graph, pool)
            end_capture(graph, gpu, pool)
            graph.reset()


def _holds_pool(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether the capture got far enough for the graph to release its pool when it is freed."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True
