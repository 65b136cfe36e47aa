"""Makes `torch.cuda` and `torch.accelerator` answer as on a machine with GPUs."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.utils.checkpoint

from . import allocator, children, generators, graphs, host_memory, waits
from .memory import attention_kernel, capacity, empty_cache, peak, reserved, resize, used
from .mode import SimulatedGpus
from .overrides import group_by_device_and_dtype, make_wrapper_subclass
from .places import address_of, machine, parse, place_of, thread


NAME = "Simulated GPU"
CAPABILITY = (8, 0)  # Ampere, whose attention kernels `memory` models
_default_streams: dict[int, "Queue"] = {}


class Queue:
    """Stands in for streams and events: all work has finished by the time that a call returns."""

    def __init__(self, device: Any = None, *_: Any, **__: Any) -> None:
        self.device = torch.device("cuda", parse("cuda" if device is None else device))

    def __enter__(self) -> Self:
        """Each thread has a current stream on each GPU."""
        thread.earlier_streams.append(thread.streams)
        thread.streams = thread.streams | {self.device.index: self}
        return self

    def __exit__(self, *_: Any) -> None:
        thread.streams = thread.earlier_streams.pop()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return thread.capture is not None and thread.capture.stream is self

    def record_event(self, event: "Queue | None" = None) -> "Queue":
        return event or Queue()

    def synchronize(self) -> None:
        if self.is_capturing():
            waits.forbid_in_capture("a wait for the stream")

    def wait(self, *_: Any, **__: Any) -> None:
        pass

    wait_stream = wait_event = record = wait


def _default_stream(device: Any = None) -> Queue:
    if (place := parse("cuda" if device is None else device)) < 0:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return _default_streams.setdefault(place, Queue(place))


def _current_stream(device: Any = None) -> Queue:
    default = _default_stream(device)
    return thread.streams.get(default.device.index, default)


class CurrentDevice(contextlib.ContextDecorator):
    def __init__(self, device: Any) -> None:
        self.device = device

    def __enter__(self) -> None:
        self.previous = thread.current_gpu
        if self.device not in (None, -1) and (place := parse(self.device)) >= 0:
            thread.current_gpu = place

    def __exit__(self, *_: Any) -> None:
        thread.current_gpu = self.previous


class MemoryPool:
    """Only its name matters: nothing is allocated from it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.id = next(graphs.pool_handles)


def is_installed() -> bool:
    return machine.gpu_count > 0


def install(count: int, memory: int = 16 * 2**30) -> None:
    """Gives this process `count` GPUs of `memory` bytes each, for good."""
    if count < 1:
        raise ValueError(f"The number of simulated GPUs must be 1 or more, not {count}.")
    if is_installed():
        raise RuntimeError("Simulated GPUs are already installed in this process.")
    # Compiled code and Hub kernels would be built for a real GPU.
    os.environ.update(TORCHDYNAMO_DISABLE="1", USE_HUB_KERNELS="0")
    # On import, these look for GPU libraries if there seems to be a GPU.
    for module in ("torch._dynamo", "bitsandbytes"):
        if importlib.util.find_spec(module):
            importlib.import_module(module)
    machine.gpu_count = count
    capacity.update(dict.fromkeys(range(count), memory))
    _replace_device_functions(count, memory)
    children.pass_on(install, count, memory)

    make_wrapper = functools.partial(make_wrapper_subclass, torch.Tensor._make_wrapper_subclass)
    torch.Tensor._make_wrapper_subclass = staticmethod(make_wrapper)  # type: ignore[method-assign]

    SimulatedGpus().__enter__()
    # A mode is per thread, and is off during `backward()`, where checkpointed code runs again.
    threading.Thread._bootstrap_inner = _simulated(threading.Thread._bootstrap_inner)  # type: ignore[attr-defined]
    checkpoint = torch.utils.checkpoint.checkpoint
    # It compares saved tensors with recomputed ones, and would see one's mark and not the other's.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {
        "shape": x.shape,
        "dtype": x.dtype,
    }
    torch.utils.checkpoint.checkpoint = lambda func, *args, **kwargs: checkpoint(_simulated(func), *args, **kwargs)
    # So do the hooks that unpack a saved tensor or get a gradient.
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
    torch._C._autograd._push_saved_tensors_default_hooks = lambda pack, unpack: push_hooks(pack, _simulated(unpack))
    register_hook = torch.Tensor.register_post_accumulate_grad_hook
    torch.Tensor.register_post_accumulate_grad_hook = (  # type: ignore[method-assign]
        lambda tensor, hook: register_hook(tensor, _simulated(hook))
    )


def unwatched() -> contextlib.AbstractContextManager:
    """For code that uses no GPU. It runs twice as fast in here, where any use of one is an error."""
    return torch.overrides._pop_mode_temporarily() if is_installed() else contextlib.nullcontext()


def _simulated(func: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(func)
    def run(*args: Any, **kwargs: Any) -> Any:
        active = any(isinstance(mode, SimulatedGpus) for mode in torch.overrides._get_current_function_mode_stack())
        with contextlib.nullcontext() if active else SimulatedGpus():
            return func(*args, **kwargs)

    return run


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _per_gpu(function: Callable[[int], Any]) -> Callable[..., Any]:
    return lambda device=None: function(parse("cuda" if device is None else device))


def _memory_stats(gpu: int) -> dict[str, int]:
    counts = {"current": used[gpu], "peak": peak[gpu]}
    stats = {f"{kind}_bytes.all.{name}": count for kind in ("allocated", "reserved") for name, count in counts.items()}
    return stats | {"reserved_bytes.all.current": reserved(gpu)}


def _fused_sdp_choice(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor | None = None, **options: Any
) -> int:
    if place_of(query) < 0:
        return torch._C._VariableFunctions._fused_sdp_choice(query, key, value, attn_mask, **options)
    return attention_kernel(query, attn_mask is not None, query.shape[-3] != key.shape[-3]).value


def _replace_device_functions(count: int, memory: int) -> None:
    properties = SimpleNamespace(name=NAME, total_memory=memory, major=CAPABILITY[0], minor=CAPABILITY[1])
    vars(properties).update(memory_clock_rate=5_001_000, memory_bus_width=256)
    shared = {
        "is_available": _returning(True),
        "device_count": _returning(count),
        "current_stream": _current_stream,
        "synchronize": _per_gpu(graphs.synchronize),
        "empty_cache": empty_cache,
        "memory_allocated": _per_gpu(lambda gpu: used[gpu]),
        "memory_reserved": _per_gpu(reserved),
        "max_memory_allocated": _per_gpu(lambda gpu: peak[gpu]),
        "memory_stats": _per_gpu(_memory_stats),
        "reset_peak_memory_stats": _per_gpu(lambda gpu: peak.__setitem__(gpu, used[gpu])),
    }
    vars(torch.cuda).update(
        shared,
        **dict.fromkeys(["Stream", "Event"], Queue),
        stream=lambda stream: stream or contextlib.nullcontext(),
        default_stream=_default_stream,
        device=CurrentDevice,
        current_device=lambda: thread.current_gpu,
        set_device=lambda device: setattr(thread, "current_gpu", parse(device)),
        mem_get_info=_per_gpu(lambda gpu: (capacity[gpu] - reserved(gpu), memory)),
        get_device_name=_returning(NAME),
        get_device_capability=_returning(CAPABILITY),
        get_device_properties=_per_gpu(lambda gpu: SimpleNamespace(**vars(properties), uuid=gpu)),
        is_bf16_supported=_returning(True),
        is_current_stream_capturing=graphs.is_capturing,
        cudart=_returning(host_memory.runtime),
        check_error=host_memory.check_error,
        CUDAGraph=graphs.Graph,
        graph=graphs.Capturing,
        graph_pool_handle=lambda: next(graphs.pool_handles),
        MemPool=MemoryPool,
        use_mem_pool=lambda pool, device=None: contextlib.nullcontext(),
        set_sync_debug_mode=waits.set_debug_mode,
        get_sync_debug_mode=lambda: waits.state.debug_mode,
    )
    random_functions = generators.cuda_functions()
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(random_functions)
    vars(torch.accelerator).update(
        shared,
        device_index=CurrentDevice,
        current_accelerator=_returning(torch.device("cuda")),
        current_device_index=torch.cuda.current_device,
        get_memory_info=torch.cuda.mem_get_info,
    )
    vars(torch).update(Generator=generators.Generator, Stream=Queue, Event=Queue, _fused_sdp_choice=_fused_sdp_choice)
    vars(torch._C).update(
        _cuda_endAllocateToPool=allocator.end_allocating_to_pool, _cuda_releasePool=allocator.release_pool
    )
    torch.backends.cudnn.is_acceptable = _returning(False)  # a CUDA build would hand an LSTM to the real library
    torch.cuda._utils._get_gpu_runtime_library = _returning(host_memory.driver)
    device_module = torch.get_device_module
    torch.get_device_module = lambda device=None: device_module("cuda" if device is None else device)
    torch._C._group_tensors_by_device_and_dtype = group_by_device_and_dtype  # type: ignore[assignment]
    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.data_ptr = address_of
