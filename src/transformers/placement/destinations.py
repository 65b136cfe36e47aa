"""Finds the tensors that a torch call writes to. The safety net must never put a copy in the place of one."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .nested_tensors import tensors_in


# The position of an argument, and its keyword.
Argument = tuple[int, str]

AUGMENTED_ASSIGNMENTS = frozenset(
    f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
)
# Neither their names nor their schemas say that they write.
KEEP_RUNNING_STATISTICS = frozenset(["batch_norm", "native_batch_norm", "instance_norm"])
RENORMALIZE_THEIR_TABLE = frozenset(["embedding", "embedding_bag"])


def destinations_of(func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    written = _written_arguments(func, name)
    if name in RENORMALIZE_THEIR_TABLE and kwargs.get("max_norm") is not None:
        written = {(1, "weight")}
    values = [args[position] if position < len(args) else kwargs.get(keyword) for position, keyword in written]
    return tensors_in([kwargs.get("out"), *values])


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or name in AUGMENTED_ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


@functools.lru_cache(maxsize=1024)
def _written_arguments(func: Any, name: str) -> set[Argument]:
    if name in KEEP_RUNNING_STATISTICS:
        first = 1 if func.__module__ == "torch.nn.functional" else 3
        return {(first, "running_mean"), (first + 1, "running_var")}
    if isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return _written_by_schema(func)
    if _is_in_place(name):
        # A fused optimizer writes to its state too.
        return {(0, "input"), (0, "self"), (0, "tensor")} | _written_by_schema(getattr(torch.ops.aten, name, None))
    return set()


def _written_by_schema(operator: Any) -> set[Argument]:
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return {each for overload in operator.overloads() for each in _written_by_schema(getattr(operator, overload))}
    if not isinstance(operator, torch._ops.OpOverload):
        return set()
    written = set()
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.add((sys.maxsize if argument.kwarg_only else position, argument.name))
    return written
