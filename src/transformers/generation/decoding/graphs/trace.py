"""
The torch calls of a real step, with their constants and the addresses that they read.

Two steps with equal traces would be captured as the same graph. So a trace shows a change that one step's numbers
hide, such as a limit that the text has not reached yet, and shows it before a graph is played over freed memory.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import eval_frame
from torch.overrides import TorchFunctionMode

from .fingerprint import address_of
from .tape import METADATA


class Trace(NamedTuple):
    calls: list[Any]
    addresses: list[Any]  # of the tensors that the step read and did not make


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Any] = []
        self._made: dict[int, tuple[weakref.ref, Any]] = {}  # by id: the tensor, and which result of which call
        self._read: list[tuple[weakref.ref, Any]] = []  # the storage, and the address

    def run(self, step: Callable[[], Any]) -> Any:
        with self:
            return step()

    def trace(self) -> Trace:
        """What has been freed since was made in the step after all, by code that no mode sees, such as TorchScript."""
        return Trace(self._calls, [None if storage() is None else address for storage, address in self._read])

    def storages(self) -> list[Any]:
        """The memory that the step read and did not make."""
        return [storage() for storage, _ in self._read]

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if getattr(func, "__name__", "") in METADATA and not isinstance(result, torch.Tensor):
            return result
        self._calls.append((func, self._describe(args), self._describe(list(kwargs.items()))))
        for place, value in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            if isinstance(value, torch.Tensor):
                self._made[id(value)] = weakref.ref(value), (len(self._calls), place)
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._describe(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if value.is_cpu and value.numel() == 1:  # a kernel takes it as a constant
            return repr(value.item())
        tensor, origin = self._made.get(id(value), (None, None))
        if tensor is not None and tensor() is value:
            return origin
        self._read.append((weakref.ref(value.untyped_storage()), address_of(value)))
        return None


# A compiled part of the model passes through the mode, which must not be compiled by itself.
eval_frame.set_code_exec_strategy(
    Tracer.__torch_function__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)
