"""Records a step as one CUDA graph for each stretch of work on one GPU, with the copies between them."""

import functools
import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ....placement.captures import between_captures, capture_lock
from .obstacles import NotReplayable
from .rehearsal import as_if_captured


# They launch nothing, so they need not start a graph.
METADATA = {"__get__", "size", "dim", "numel", "is_floating_point", "stride", "is_contiguous", "__len__"}
# Later versions release the pool of a spoilt capture by themselves.
LEAKS_SPOILT_POOLS = torch.__version__ < "2.14"


@functools.cache
def _capture_stream(callers_stream: Any) -> Any:
    """The default stream cannot be captured, and torch has only a few others, which it hands out in turn."""
    return torch.cuda.Stream(callers_stream.device)


class Tape(TorchFunctionMode):
    """Nothing runs while it records. `outputs` are filled by each `play`."""

    def __init__(self, step: Callable[[], Any], gpus: list[torch.device]) -> None:
        super().__init__()
        self._steps: list[Callable[[], Any]] = []
        self._streams = {gpu: _capture_stream(torch.cuda.current_stream(gpu)) for gpu in gpus}
        self._pools = {gpu: torch.cuda.graph_pool_handle() for gpu in gpus}
        self._sent: dict[Any, tuple[torch.Tensor, int, torch.Tensor]] = {}
        self._gpu: torch.device | None = None
        self._capture = ExitStack()
        with capture_lock(), ExitStack() as settings:
            # Outside inference mode tensors count their changes. A cached cast would be freed under the graph.
            settings.enter_context(torch.inference_mode(False))
            settings.enter_context(torch.no_grad())
            settings.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if gc.isenabled():  # to free an old graph is an error during a capture
                settings.callback(gc.enable)
                gc.disable()
            # A capture can neither use torch's cached memory nor free it, and the pools of dead graphs count as such.
            torch.cuda.empty_cache()
            self._capture_nothing()
            self._record(step, gpus)

    def __del__(self) -> None:
        between_captures(self._steps.clear)  # another thread may be capturing

    def play(self) -> None:
        for step in self._steps:
            step()

    def _record(self, step: Callable[[], Any], gpus: list[torch.device]) -> None:
        try:
            self._open(gpus[0])
            with self if len(gpus) > 1 else nullcontext():
                self.outputs = as_if_captured(step)
            self._close()
        except BaseException:
            with suppress(RuntimeError):  # a spoilt capture raises as it ends
                self._close()
            self._steps.clear()
            with suppress(RuntimeError):
                self._capture_nothing()
            raise
        self._capture_nothing()

    def _capture_nothing(self) -> None:
        """
        Captures and drops an empty graph on each stream, which makes torch forget that stream's cuBLAS workspace.

        A workspace lies in the pool of the first capture that needs it, and would be freed with that pool under all
        later graphs of the stream. This way each tape allocates its own, which lasts as long as its graphs.
        It also makes the GPU's generator usable again after a spoilt capture.
        """
        for gpu, stream in self._streams.items():
            with torch.cuda.device(gpu), torch.cuda.stream(stream):
                graph = torch.cuda.CUDAGraph()
                pool = torch.cuda.graph_pool_handle()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                _end(graph, gpu, pool)
                graph.reset()

    def _open(self, gpu: torch.device) -> None:
        self._close()
        if gpu not in self._streams:
            raise NotReplayable(f"it computes on {gpu}, where it has no weights")
        graph, self._gpu = torch.cuda.CUDAGraph(), gpu
        self._capture.enter_context(torch.cuda.device(gpu))
        self._capture.enter_context(torch.cuda.stream(self._streams[gpu]))
        graph.capture_begin(self._pools[gpu], capture_error_mode="thread_local")
        self._capture.callback(_end, graph, gpu, self._pools[gpu])
        self._steps.append(graph.replay)

    def _close(self) -> None:
        self._capture.close()
        self._gpu = None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in METADATA:
            return func(*args, **kwargs)
        gpus = [leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
        named = _named_device(name, args, kwargs)
        if name in ("to", "cuda", "type_as") and named is not None and named.type == "cuda" and args[0].is_cuda:
            if named != args[0].device:
                return self._send(args[0], named, functools.partial(func, *args, **kwargs), (name, args[1:], kwargs))
            if name == "to" and len(args) == 2 and not torch.is_tensor(args[1]) and kwargs.keys() <= {"non_blocking"}:
                return args[0]  # accelerate's hooks, when the tensor is there already
        if name in ("copy_", "__setitem__") and len(set(gpus)) > 1:
            self._close()
            self._steps.append(functools.partial(func, *args, **kwargs))
            self._open(gpus[0])
            return args[0] if name == "copy_" else None
        gpu = named or next(iter(gpus), None)
        if gpu is not None and gpu.type == "cuda" and gpu != self._gpu:
            self._open(gpu)
        return func(*args, **kwargs)

    def _send(self, source: torch.Tensor, gpu: torch.device, move: Callable[[], Any], how: Any) -> torch.Tensor:
        """accelerate sends the mask and the rotary tables anew to each block. Here they cross once."""
        version = object() if source.is_inference() else source._version
        key = (
            id(source),
            version,
            *((leaf.device, leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(how)),
        )
        if key not in self._sent or self._sent[key][0]._version != self._sent[key][1]:
            self._close()
            copy = move()
            self._sent[key] = copy, copy._version, source
            self._steps.append(functools.partial(copy.copy_, source))
        if self._gpu != gpu:
            self._open(gpu)
        return self._sent[key][0]


def _end(graph: torch.cuda.CUDAGraph, gpu: torch.device, pool: tuple[int, int]) -> None:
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


def _holds_pool(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether the capture got far enough for the graph to release its pool when it is freed."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def _named_device(name: str, args: tuple, kwargs: dict[str, Any]) -> torch.device | None:
    named = kwargs.get("device")
    if named is None and name in ("to", "cuda", "type_as"):
        devices = (getattr(arg, "device", arg) for arg in args[1:])
        named = next(
            (each for each in devices if type(each) in (int, str, torch.device)), "cuda" if name == "cuda" else None
        )
    if named is None:
        return None
    device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device
