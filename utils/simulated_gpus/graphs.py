"""
CUDA graphs that go wrong as real ones do.

A capture changes no tensor and leaves its results unset. A replay runs no Python, and uses the captured memory.
To get the shapes of results, the operations do run during a capture, and are undone when it ends.
"""

import itertools
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from . import allocator, faults, generators, host_memory, memory, rules, waits
from .graph_memory import Blocks, Kernel, Workspace, held_tensor
from .places import CPU, place_of, storage_of, tensors_in, thread


pool_handles = zip(itertools.repeat(0), itertools.count(1))
BLAS_KERNELS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "linear", "matmul"}
RELEASES_SPOILT_POOLS = torch.__version__ >= "2.14"
# By stream and thread: the pool that holds cuBLAS's workspace, which is that of the first capture to need it
_workspaces: dict[tuple[Any, int], allocator.Pool] = {}
_underway: list["Graph"] = []


class Graph:
    stream: Any
    gpu: int
    _pool: allocator.Pool

    def __init__(self, keep_graph: bool = False) -> None:
        self._holds_pool = False
        self.reset()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.reset()

    def reset(self) -> None:
        """It drops the workspaces of its stream, although other graphs may have captured their addresses."""
        if self._holds_pool:
            allocator.release_pool(self.gpu, self._pool)
            for key in list(_workspaces):
                if key[0] is self.stream:
                    _workspaces.pop(key, None)
        self._holds_pool = False
        self._workspace_pool: allocator.Pool | None = None
        self.is_spoilt = self._is_captured = False
        self.kernels: list[Kernel] = []
        self._blocks = Blocks()
        self._peak = 0
        self._room: memory.Allocation | None = None
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if self._is_captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self.stream = torch.cuda.current_stream()
        if self.stream == torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        waits.forbid_in_capture("a second capture")
        faults.meet("capture")
        self.gpu, self._pool, thread.capture = thread.current_gpu, pool or next(pool_handles), self
        self._random_state = generators.defaults[self.gpu].get_state()
        if capture_error_mode == "global":
            waits.state.strict_captures = [*waits.state.strict_captures, self]
        _underway.append(self)
        allocator.pool_users[self.gpu, self._pool] += 1
        allocator.captures[threading.get_ident()] = self.gpu, self._pool

    def capture_end(self) -> None:
        if thread.capture is not self or torch.cuda.current_stream() != self.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        thread.capture = None
        _underway.remove(self)
        if faults.active.failing_captures and self.kernels:
            self.is_spoilt = True
        allocator.end_allocating_to_pool(self.gpu, self._pool)
        self._holds_pool = RELEASES_SPOILT_POOLS or not self.is_spoilt
        if any(operation.overloadpacket.__name__ in BLAS_KERNELS for operation, *_ in self.kernels):
            self._workspace_pool = _workspaces.setdefault((self.stream, threading.get_ident()), self._pool)
        waits.state.strict_captures = [each for each in waits.state.strict_captures if each is not self]
        with _unseen():
            generators.defaults[self.gpu].set_state(self._random_state)
            while self.overwritten:
                Tensor.copy_(*self.overwritten.pop())
            for result in tensors_in([held_tensor(each) for kernel in self.kernels for each in kernel.results]):
                result.fill_(torch.nan if result.is_floating_point() else 0)  # a later capture may index by it
        if self.is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        if not self.kernels:
            warnings.warn("The CUDA Graph is empty.", stacklevel=2)
        if memory.cache is None:  # which would keep the freed blocks in the pool
            self._room = memory.Allocation(self.gpu, max(self._peak - memory.used[self.gpu], 0))
        self._is_captured = True

    def add(self, kernels: list[Kernel], overwritten: list[tuple[Tensor, Tensor]]) -> None:
        """For the kernels of one torch function, and what they wrote over."""
        with _unseen():
            for kernel in kernels:
                self.kernels.append(self._blocks.with_views(kernel, len(self.kernels)))
            self.overwritten += [(tensor, before) for tensor, before in overwritten if not self._blocks.has(tensor)]
        self._peak = max(self._peak, memory.used[self.gpu])

    def pool(self) -> Any:
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def replay(self) -> None:
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        waits.forbid_in_capture("a replay")
        faults.meet("replay")
        if self._workspace_pool is not None and not allocator.pool_users[self.gpu, self._workspace_pool]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered (a freed cuBLAS workspace)")
        workspace = Workspace()
        with _unseen(), generators.drawing_on(self.gpu):
            for number, (operation, *operands) in enumerate(self.kernels):
                args, kwargs, results = workspace.tensors(operands)
                values = operation(*host_memory.as_read(operation, args), **kwargs)
                if host_memory.locked:
                    host_memory.count_reads(operation, args, values)
                for result, value in zip(results, tensors_in([values])):
                    if result is not None:
                        is_wrong = faults.active.wrong_replays and result.is_floating_point()
                        result.copy_(1.5 * value if is_wrong else value)
                workspace.drop_after(number)


class Capturing(ExitStack):
    """`torch.cuda.graph`"""

    def __init__(
        self, cuda_graph: Graph, pool: Any = None, stream: Any = None, capture_error_mode: str = "global"
    ) -> None:
        super().__init__()
        self._graph, self._stream, self._options = (
            cuda_graph,
            stream or torch.cuda.Stream(),
            (pool, capture_error_mode),
        )

    def __enter__(self) -> Any:
        self.enter_context(torch.cuda.device(self._stream.device))
        self.enter_context(torch.cuda.stream(self._stream))
        self._graph.capture_begin(*self._options)
        self.callback(self._graph.capture_end)


def synchronize(gpu: int) -> None:
    """A wait for all streams of a GPU spoils each capture on it, of any thread and in any mode."""
    waits.forbid_in_capture("a wait for the GPU")
    captures = [graph for graph in _underway if graph.gpu == gpu]
    for graph in captures:
        graph.is_spoilt = True
    if captures:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing (in another thread)")


def is_capturing() -> bool:
    return thread.capture is not None and torch.cuda.current_stream() == thread.capture.stream


def watched(call: Callable[[], Any], inputs: list[Tensor]) -> Any:
    """Runs one torch function, finds the waits inside it, and adds its kernels to this thread's capture."""
    thread.has_waited = False
    with _Kernels(any(place_of(tensor) >= 0 for tensor in inputs)) as kernels:
        result = call()
    graph, written = thread.capture, [tensor for tensor, _ in kernels.overwritten]
    gpus = {place_of(tensor) for tensor in tensors_in([result, written])} - {CPU}
    if graph is not None and kernels.launched and gpus:
        if gpus != {graph.gpu}:
            waits.forbid_in_capture("work on a second GPU")
        if torch.cuda.current_stream(graph.gpu) == graph.stream:  # other streams go on as ever
            graph.add(kernels.launched, kernels.overwritten)
    return result


class _Kernels(TorchDispatchMode):
    def __init__(self, is_on_gpu: bool) -> None:
        super().__init__()
        self.launched: list[Kernel] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self._is_on_gpu, self._made = is_on_gpu, set[int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self._is_on_gpu and _waits(func.overloadpacket.__name__, args, kwargs):
            waits.wait()
        if thread.capture is None or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((each.name for each in func._schema.arguments), args)) | kwargs
        written = tensors_in(
            given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
        )
        self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in written if place_of(tensor) >= 0]
        held = tree_map_only(Tensor, self._held, (args, kwargs))
        result = func(*args, **kwargs)
        old = {id(storage_of(tensor)) for tensor in tensors_in([*args, *kwargs.values()])}
        results = [None if id(storage_of(each)) in old else each.detach() for each in tensors_in([result])]
        self._made |= {id(storage_of(each)) for each in tensors_in(results)}
        if written or tensors_in(results):
            self.launched.append(Kernel(func, held[0], held[1], results))
        return result

    def _held(self, tensor: Tensor) -> Tensor:
        """A GPU's memory, whatever later becomes of the tensor. A number on the CPU, as it is now."""
        return tensor.detach() if place_of(tensor) >= 0 or id(storage_of(tensor)) in self._made else tensor.clone()


def _waits(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """The waits that no torch function shows, as in `x[:n]` for a tensor `n`."""
    if name == "_local_scalar_dense":  # a CPU's kernel also reads values of its own, to check them
        return place_of(args[0]) >= 0
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None and isinstance(args[-1], Tensor)
    if name in ("index", "index_put_"):
        uploads_value = name == "index_put_" and not args[2].dim() and place_of(args[2]) == CPU
        return uploads_value or any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in rules.KERNELS_THAT_WAIT


def _unseen() -> ExitStack:
    stack = ExitStack()
    for manager in (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.inference_mode(),
        torch._C._DisableAutocast(),
    ):
        stack.enter_context(manager)
    return stack
