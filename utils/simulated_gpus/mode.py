"""The torch function mode that sees every call, checks it, and marks its result."""

import functools
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from . import checks, faults, generators, graphs, host_memory, memory, rules, tf32, waits
from .overrides import OVERRIDES, attribute, to
from .places import CPU, META, mark, parse, place_of, shared_place, tensors_in, thread
from .traffic import record_copy, record_sync


INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")
PLACING_KEYWORDS = frozenset(["device", "generator", "pin_memory"])


class SimulatedGpus(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        # A mode goes before a tensor subclass, whose own calls would then not be simulated.
        for kind in types:
            if kind is not Tensor and torch._C._is_torch_function_enabled():
                with self:
                    if (result := kind.__torch_function__(func, types, args, kwargs)) is not NotImplemented:
                        return result
        operation = getattr(func, "__name__", "")
        if operation == "__get__":
            return attribute(func, args[0])
        if operation in rules.DEVICELESS:
            return func(*args, **kwargs)
        if operation in rules.TRITON_KERNELS and sys.modules.get("triton", sys) is None:  # its import is blocked
            raise ModuleNotFoundError("No module named 'triton'")
        if operation == "copy_rows":
            faults.meet("expert_kernel")
            if faults.active.wrong_expert_kernel:
                with self:
                    args = (args[0], args[1].clamp(max=0), *args[2:])
        if tf32.applies_to(operation):
            func = tf32.rounding(func)
        if thread.capture is not None or waits.state.debug_mode:
            inputs = tensors_in([*args, *kwargs.values()])
            return graphs.watched(lambda: self._call(func, operation, args, kwargs), inputs)
        if host_memory.locked and any(map(host_memory.is_in_ram, tensors_in([*args, *kwargs.values()]))):
            with host_memory.CountsReads():
                return self._call(func, operation, args, kwargs)
        if operation in rules.VIEWS or (operation == "__getitem__" and checks.is_basic(args[1])):
            return func(*args, **kwargs)
        # Most calls have all their tensors in one place, and meet no rule. The tests spend their time here.
        if _only_compares_places(operation) and PLACING_KEYWORDS.isdisjoint(kwargs):
            place = shared_place([*args, *kwargs.values()] if kwargs else args)
            if place is not None:
                return mark(func(*args, **kwargs), place)
        return self._call(func, operation, args, kwargs)

    def _call(self, func: Any, operation: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if operation in rules.HOST_ONLY:
            position = rules.HOST_ONLY[operation]
            if any(place_of(tensor) >= 0 for tensor in tensors_in(args[position : position + 1])):
                raise RuntimeError(f"{operation} expected a tensor on the cpu")
        if operation in OVERRIDES:
            return OVERRIDES[operation](func, *args, **kwargs)

        device = kwargs.get("device")
        is_constructor = func in default_device._device_constructors()
        if device is None and is_constructor:
            device = default_device.CURRENT_DEVICE
        if (
            operation in rules.FROM_DATA
            and args
            and not isinstance(args[0], Tensor)
            and hasattr(args[0], "__cuda_array_interface__")
        ):
            return host_memory.mapped(args[0], parse(device or "cuda"))
        if operation in rules.FROM_DATA and args and isinstance(args[0], Tensor):
            copy = operation == "tensor"
            return to(func, args[0].detach() if copy else args[0], device=device, dtype=kwargs.get("dtype"), copy=copy)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}

        inputs = tensors_in([*args, *kwargs.values()])
        if device is not None:
            place = parse(device)
            kwargs = kwargs | {"device": "meta" if place == META else "cpu"}
        else:
            place = CPU if is_constructor else _result_place(func, operation, inputs, args, kwargs)
        args = _as_received(operation, args, place)
        checks.check_generator(kwargs.get("generator"), place)
        with generators.drawing_on(place) if operation.strip("_") in rules.RANDOM else nullcontext():
            is_one_draw = operation == "multinomial" and place >= 0 and (*args, kwargs.get("num_samples"))[1] == 1
            result = generators.draw_one(inputs[0], kwargs.get("generator")) if is_one_draw else func(*args, **kwargs)
        if place >= 0 and operation == "scaled_dot_product_attention":
            query, key, mask = inputs[0], inputs[1], inputs[3] if len(inputs) > 3 else None
            is_grouped = kwargs.get("enable_gqa", False) and query.shape[-3] != key.shape[-3]
            memory.Allocation(place, memory.attention_scratch(query, key, mask, is_grouped) + result.nbytes)
        if place >= 0 and operation in rules.SYNCS:
            record_sync()
        if place >= 0 and operation in rules.FROM_DATA:
            result = result.clone()  # it may share its memory with a NumPy array
        if place >= 0 and operation in rules.UPLOADS and result.numel():
            record_copy(result, CPU, place)
        return mark(result, place, inputs)


@functools.cache
def _only_compares_places(operation: str) -> bool:
    constructors = {constructor.__name__ for constructor in default_device._device_constructors()}
    tables = (constructors, INDEXING, OVERRIDES, rules.HOST_ONLY, rules.UPLOADS, rules.SYNCS)
    return operation.strip("_") not in rules.RANDOM and not any(operation in table for table in tables)


def _as_received(operation: str, args: tuple, place: int) -> tuple:
    """The arguments of a call, with what it copies from another GPU as that arrives."""
    if operation == "_foreach_copy_":
        sources = [faults.as_received(source, place_of(source), place_of(to)) for to, source in zip(*args[:2])]
        return (args[0], sources, *args[2:])
    position = rules.COPIED_ARGUMENT.get(operation, len(args))
    if position >= len(args) or not isinstance(source := args[position], Tensor):
        return args
    return (*args[:position], faults.as_received(source, place_of(source), place), *args[position + 1 :])


def _result_place(func: Any, operation: str, inputs: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> int:
    if operation in ("__getitem__", "__setitem__"):
        return checks.indexed_place(operation, *args)
    if operation in ("index_put", "index_put_"):
        return checks.indexed_place(operation, inputs[0], inputs[1:-1], inputs[-1], kwargs.get("accumulate", False))
    if operation in rules.UNCHECKED or operation.startswith(("new", "_foreach")) or operation.endswith("_like"):
        place = place_of(inputs[0]) if inputs else CPU
        if operation == "copy_" and len(inputs) > 1 and place_of(inputs[1]) != place:
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
            record_copy(inputs[1], place_of(inputs[1]), place, non_blocking)
        return place
    core = operation.strip("_")
    return checks.common_place(operation, core, checks.operands(func, core, args, kwargs))
