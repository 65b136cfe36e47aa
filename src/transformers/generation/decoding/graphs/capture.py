"""Captures a step as one CUDA graph for each stretch of work on one GPU, with the copies between them."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ....placement.captures import between_captures, capture_lock
from ....placement.torch_calls import (
    METADATA,
    MOVES,
    WRITES,
    asks_only_for_device,
    gpus_of_arguments,
    name_of,
    requested_device,
)
from .cuda_graphs import begin_capture, capture_settings, capture_stream, end_capture, reset_streams
from .obstacles import NotReplayable
from .rehearsal import as_if_captured


class _Transfer(NamedTuple):
    """A tensor that the step has moved to another GPU."""

    source: torch.Tensor  # held, so that no other tensor gets its id
    copy: torch.Tensor
    copy_version: int

    @property
    def is_unchanged(self) -> bool:
        return self.copy._version == self.copy_version


class CapturedStep(TorchFunctionMode):
    """
    Captures `step` as it is constructed, which runs no kernel. Each `play` then fills `outputs`, the step's result.

    On several GPUs it watches the step's torch calls, and begins a new graph whenever they turn to another GPU.
    """

    def __init__(self, step: Callable[[], Any], gpus: list[torch.device]) -> None:
        super().__init__()
        self.outputs: Any = None
        self._launches: list[Callable[[], object]] = []  # replays of graphs, and copies between GPUs
        self._streams = {gpu: capture_stream(torch.cuda.current_stream(gpu)) for gpu in gpus}
        self._pools = {gpu: torch.cuda.graph_pool_handle() for gpu in gpus}
        self._transfers: dict[Hashable, _Transfer] = {}
        self._current_gpu: torch.device | None = None
        self._current_graph = ExitStack()  # to close it ends that graph's capture
        with capture_lock(), capture_settings():
            reset_streams(self._streams)
            self._capture(step, gpus)

    def __del__(self) -> None:
        between_captures(self._launches.clear)  # another thread may be capturing

    def play(self) -> None:
        for launch in self._launches:
            launch()

    def take_outputs(self) -> Any:
        """Returns `outputs` and lets go of them, so that the caller decides which parts stay alive."""
        outputs = self.outputs
        self.outputs = None
        return outputs

    def _capture(self, step: Callable[[], Any], gpus: list[torch.device]) -> None:
        try:
            self._begin_graph(gpus[0])
            if len(gpus) == 1:
                self.outputs = as_if_captured(step)
            else:
                with self:
                    self.outputs = as_if_captured(step)
            self._end_graph()
        except BaseException:
            with suppress(RuntimeError):  # a spoilt capture raises as it ends
                self._end_graph()
            self._launches.clear()
            with suppress(RuntimeError):
                reset_streams(self._streams)
            raise
        reset_streams(self._streams)

    def _begin_graph(self, gpu: torch.device) -> None:
        self._end_graph()
        if gpu not in self._streams:
            raise NotReplayable(f"it computes on {gpu}, where it has no weights")
        graph = torch.cuda.CUDAGraph()
        pool = self._pools[gpu]
        self._current_gpu = gpu
        self._current_graph.enter_context(torch.cuda.device(gpu))
        self._current_graph.enter_context(torch.cuda.stream(self._streams[gpu]))
        begin_capture(graph, pool)
        self._current_graph.callback(end_capture, graph, gpu, pool)
        self._launches.append(graph.replay)

    def _end_graph(self) -> None:
        self._current_graph.close()
        self._current_gpu = None

    def _switch_to(self, gpu: torch.device) -> None:
        if gpu != self._current_gpu:
            self._begin_graph(gpu)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name in METADATA:
            return func(*args, **kwargs)
        gpus = gpus_of_arguments(args, kwargs)
        device = requested_device(name, args, kwargs)

        if name in MOVES and device is not None and device.type == "cuda" and args[0].is_cuda:
            source = args[0]
            if device != source.device:
                key = _transfer_key(name, args, kwargs)
                return self._transfer(key, source, device, move=partial(func, *args, **kwargs))
            if asks_only_for_device(name, args, kwargs):
                return source  # accelerate's hooks ask for this, and it must not begin a graph

        if name in WRITES and len(set(gpus)) > 1:
            self._end_graph()
            self._launches.append(partial(func, *args, **kwargs))
            self._begin_graph(gpus[0])
            return args[0] if name == "copy_" else None

        if device is None and gpus:
            device = gpus[0]
        if device is not None and device.type == "cuda":
            self._switch_to(device)
        return func(*args, **kwargs)

    def _transfer(
        self, key: Hashable, source: torch.Tensor, gpu: torch.device, move: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        """Moves `source` between two graphs, and once: accelerate sends the mask and rotary tables to each block."""
        transfer = self._transfers.get(key)
        if transfer is None or not transfer.is_unchanged:
            self._end_graph()
            copy = move()
            transfer = _Transfer(source, copy, copy._version)
            self._transfers[key] = transfer
            self._launches.append(partial(copy.copy_, source))
        self._switch_to(gpu)
        return transfer.copy


def _transfer_key(name: str, args: tuple, kwargs: dict[str, Any]) -> Hashable:
    """Equal for two calls that move the same, unchanged tensor in the same way."""
    source = args[0]
    # An inference tensor does not count its changes, so its key equals no other.
    version = object() if source.is_inference() else source._version
    key: list[Hashable] = [id(source), version, name]
    for option in tree_leaves((args[1:], kwargs)):
        if torch.is_tensor(option):
            key.append((option.device, option.dtype))
        else:
            key.append(option)
    return tuple(key)
