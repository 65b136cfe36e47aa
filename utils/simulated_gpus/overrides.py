"""Stand-ins for the torch functions that name or change a device, or that do more on CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import faults
from .checks import clash, common_place
from .places import CPU, META, address_of, mark, name_of, parse, place_of, storage_of
from .traffic import record_copy


def move(tensor: Tensor, place: int, dtype: torch.dtype | None = None, copy: bool = False, **options: Any) -> Tensor:
    source, dtype = place_of(tensor), dtype or tensor.dtype
    if META in (source, place):
        return Tensor.to(tensor, "meta" if place == META else "cpu", dtype)
    if source != place and is_traceable_wrapper_subclass(tensor):
        moved = _moved_inside(tensor, place)
        return moved if dtype == tensor.dtype else mark(Tensor.to(moved, dtype), place)
    if source != place:
        record_copy(tensor, source, place, options.get("non_blocking", False))
        tensor = faults.as_received(tensor, source, place)
    return mark(Tensor.to(tensor, dtype, copy=copy or source != place, **options), place)


def _moved_inside(wrapper: Any, place: int) -> Tensor:
    """Its own code would see two CPUs, and copy nothing. So it keeps its layout, which it might not for a real GPU."""
    moved = Tensor._make_wrapper_subclass(type(wrapper), wrapper.shape, strides=wrapper.stride(), dtype=wrapper.dtype)
    vars(moved).update(vars(wrapper))
    vars(moved).pop("_is_param", None)
    for name in wrapper.__tensor_flatten__()[0]:
        vars(moved)[name] = move(getattr(wrapper, name), place)
    return moved


def make_wrapper_subclass(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A mode does not see this call."""
    is_meta = kwargs.get("device") is not None and parse(kwargs["device"]) == META
    return func(*args, **kwargs | {"device": "meta" if is_meta else "cpu"})


def to(_: Any, tensor: Tensor, *args: Any, device: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    place = place_of(tensor) if device is None else parse(device)
    if device is dtype is None and len(args) == 1 and options.keys() <= {"non_blocking"}:
        if args[0] is tensor.dtype or (type(args[0]) is torch.device and args[0] == _device_of(place)):
            return tensor
    for arg in args:
        if isinstance(arg, Tensor):
            place, dtype = place_of(arg), arg.dtype
        elif isinstance(arg, (torch.dtype, type)):
            dtype = arg
        elif isinstance(arg, bool):
            options.setdefault("non_blocking", arg)
        elif arg is not None:
            place = parse(arg)
    # To torch "cpu:0" is another device than "cpu", and no tensor is ever on it.
    if any(isinstance(each, (str, torch.device)) and str(each).startswith("cpu:") for each in (*args, device)):
        options["copy"] = True
    return move(tensor, place, dtype, **options)


@functools.cache
def _device_of(place: int) -> torch.device:
    return torch.device(name_of(place))


def cuda(_: Any, tensor: Tensor, device: Any = None, non_blocking: bool = False, **__: Any) -> Tensor:
    return move(tensor, parse("cuda" if device is None else device), non_blocking=non_blocking)


def attribute(getter: Any, tensor: Tensor) -> Any:
    field = getattr(getter.__self__, "__name__", "")
    if field in ("device", "is_cuda", "is_cpu", "grad") and (place := place_of(tensor)) >= 0:
        if field == "grad":
            return mark(getter(tensor), place)
        return _device_of(place) if field == "device" else field == "is_cuda"
    return getter(tensor)


def data_ptr(func: Any, tensor: Tensor) -> int:
    address = func(tensor)
    if address and place_of(tensor) >= 0:
        storage = storage_of(tensor)
        address += address_of(storage) - torch._C.StorageBase.data_ptr(storage)
    return address


def with_indices_as_gpus(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A CPU build refuses a bare index, where a CUDA build reads it as a GPU."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return func(*args, **kwargs)


def numpy(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (place := place_of(tensor)) >= 0 and not kwargs.get("force"):
        raise TypeError(f"can't convert {name_of(place)} device type tensor to numpy. Use Tensor.cpu() first.")
    return func(tensor, *args, **kwargs)


def type_(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and (isinstance(args[0], str) or getattr(args[0], "is_cuda", None) is False):  # a CPU tensor type
        tensor = move(tensor, CPU)
    return mark(func(tensor, *args, **kwargs), place_of(tensor))


def histc(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (place := place_of(tensor)) < 0:
        return func(tensor, *args, **kwargs)
    return mark(func(tensor.double(), *args, **kwargs).to(tensor.dtype), place)  # CUDA also takes integers


def matrix_product(func: Any, *args: Tensor, **kwargs: Any) -> Tensor:
    place = common_place(func.__name__, func.__name__, [*args, *(v for v in kwargs.values() if isinstance(v, Tensor))])
    if place >= 0 and (dtype := kwargs.pop("out_dtype", None)):  # an overload that only CUDA has
        args = tuple(arg.to(dtype) for arg in args)
    return mark(func(*args, **kwargs), place)


_group_by_real_device = torch._C._group_tensors_by_device_and_dtype


def group_by_device_and_dtype(lists: list[list[Any]], with_indices: bool = False) -> dict:
    """
    Optimizers and gradient clipping launch one kernel for each group. A mode does not see this call.

    The first list decides. A tensor of another list must be on the same device, or be a count of steps on the CPU.
    """
    places = [CPU if tensor is None else place_of(tensor) for tensor in lists[0]] if lists else []
    if all(place < 0 for place in places):
        return _group_by_real_device(lists, with_indices)
    for tensors in lists[1:]:
        for tensor, place in zip(tensors, places):
            if tensor is not None and place_of(tensor) != place and (place_of(tensor) != CPU or tensor.numel() != 1):
                raise clash("_group_tensors_by_device_and_dtype", place, place_of(tensor))
    groups = {}
    for place in dict.fromkeys(places):
        rows = [row for row, each in enumerate(places) if each == place]
        there = [[tensors[row] for row in rows] if tensors else [] for tensors in lists]
        for (_, dtype), (grouped, indices) in _group_by_real_device(there, with_indices).items():
            groups[_device_of(place), dtype] = grouped, [rows[index] for index in indices]
    return groups


OVERRIDES: dict[str, Callable[..., Any]] = {
    "to": to,
    "type_as": to,
    "cuda": cuda,
    "cpu": lambda _, tensor, **options: move(tensor, CPU, **options),
    "get_device": lambda _, tensor: max(place_of(tensor), CPU),
    "device": with_indices_as_gpus,
    "_parse_to": with_indices_as_gpus,
    "data_ptr": data_ptr,
    "numpy": numpy,
    "__array__": numpy,
    "type": type_,
    "pin_memory": lambda _, tensor, *__: tensor,
    "record_stream": lambda *_: None,
    "histc": histc,
    "mm": matrix_product,
    "bmm": matrix_product,
}
