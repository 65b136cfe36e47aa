"""
The torch calls of a real step, with their constants and the addresses that they read.

Two steps with equal traces would be captured as the same graph. So a trace shows a change that one step's numbers
hide, such as a limit that the text has not reached yet, and shows it before a graph is played over freed memory.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.overrides import TorchFunctionMode

from ....placement.torch_calls import METADATA, name_of
from .fingerprint import Address, address_of


Result = TypeVar("Result")


class Trace(NamedTuple):
    calls: list[object]
    addresses: list[Address | None]  # of the tensors that the step read and did not make


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[object] = []
        # By id: a tensor that the step made, and which result of which call it is
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], tuple[int, int]]] = {}
        self._read: list[tuple[weakref.ref[torch.UntypedStorage], Address]] = []

    def run(self, step: Callable[[], Result]) -> Result:
        with self:
            return step()

    def trace(self) -> Trace:
        """What has been freed since was made in the step after all, by code that no mode sees, such as TorchScript."""
        return Trace(self._calls, [None if storage() is None else address for storage, address in self._read])

    def storages(self) -> list[torch.UntypedStorage | None]:
        """The memory that the step read and did not make."""
        return [storage() for storage, _ in self._read]

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if name_of(func) in METADATA and not isinstance(result, torch.Tensor):
            return result
        self._calls.append((func, self._describe(args), self._describe(list(kwargs.items()))))
        results = result if isinstance(result, (list, tuple)) else [result]
        for index, value in enumerate(results):
            if isinstance(value, torch.Tensor):
                origin = (len(self._calls), index)
                self._made[id(value)] = (weakref.ref(value), origin)
        return result

    def _describe(self, value: object) -> object:
        """Describes a constant by its value, and a tensor by the call that made it. Notes any other as read."""
        if isinstance(value, (list, tuple)):
            return [self._describe(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if value.is_cpu and value.numel() == 1:  # a kernel takes it as a constant
            return repr(value.item())
        if id(value) in self._made:
            reference, origin = self._made[id(value)]
            if reference() is value:  # or else the id has been used again
                return origin
        self._read.append((weakref.ref(value.untyped_storage()), address_of(value)))
        return None


# A compiled part of the model passes through the mode, which must not be compiled by itself.
eval_frame.set_code_exec_strategy(
    Tracer.__torch_function__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)
